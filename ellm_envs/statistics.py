"""Episode statistics. The ground truth that is read here reaches neither the goals nor the agent."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ellm_envs.crafter.state import ACHIEVEMENTS
from ellm_envs.vector import Info
from ellm_utils.state import Stateful

Record = dict[str, float]  # one episode
CHART_NAMES = {"reward": "episodic_return", "length": "episodic_length", "intrinsic_reward": "intrinsic_return"}


def measure_episodes(info: Info, index: int) -> Record:
    """The success rate and the achievement counts of one environment, as far as it reports them."""
    truth, record = info["truth"], {}
    if "success_rate" in truth:
        record["success_rate"] = round(float(truth["success_rate"][index]), 4)
    if "achievements" in truth:
        counts = truth["achievements"][index].tolist()
        record |= {f"achievement_{name}": count for name, count in zip(ACHIEVEMENTS, counts, strict=True)}
    return record


def summarize_episodes(records: list[Record]) -> dict[str, Any]:
    """The mean success rates; or, for episodes without a task, the share that unlocked each achievement."""
    if "success_rate" in records[0]:
        names = [name for name in records[0] if name.endswith("success_rate")]
        return {name: round(float(np.mean([record[name] for record in records])), 4) for name in names}
    rates = np.mean([[record[f"achievement_{name}"] > 0 for name in ACHIEVEMENTS] for record in records], axis=0)
    return {
        "achievements_per_episode": round(float(rates.sum()), 4),
        "achievement_rates": dict(zip(ACHIEVEMENTS, rates.round(4).tolist(), strict=True)),
        "episodic_return": round(float(np.mean([record["reward"] for record in records])), 4),
    }


class EpisodeStatistics(Stateful):
    """The returns and lengths of live episodes, and the records of finished ones."""

    def __init__(self, num_envs: int, measure: Callable[[Info, int], Record]) -> None:
        self._measure = measure
        self.lengths = np.zeros(num_envs, np.int64)
        self.returns = np.zeros(num_envs)
        self.intrinsic_returns = np.zeros(num_envs)
        self.term_returns: dict[str, np.ndarray] = {}  # of each term of the reward that is trained on
        self.episode_count = 0
        self.unlock_counts = np.zeros(len(ACHIEVEMENTS))  # episodes with each achievement
        self._recent_records: list[Record] = []

    def record_step(
        self, info: Info, env_rewards: np.ndarray, intrinsic_rewards: np.ndarray, terms: dict[str, np.ndarray]
    ) -> list[Record]:
        """Return the records of the episodes that this step ended."""
        self.lengths += 1
        self.returns += env_rewards
        self.intrinsic_returns += intrinsic_rewards
        for name, values in terms.items():
            self.term_returns[name] = self.term_returns.get(name, 0.0) + values
        records = []
        for index in info["_final_info"].nonzero()[0]:
            record = {"length": int(self.lengths[index]), "reward": round(float(self.returns[index]), 2)}
            record["intrinsic_reward"] = round(float(self.intrinsic_returns[index]), 3)
            for name, returns in self.term_returns.items():
                record[name] = round(float(returns[index]), 3)
                returns[index] = 0
            records.append(record | self._measure(info["final_info"], index))
            self.unlock_counts += [records[-1].get(f"achievement_{name}", 0) > 0 for name in ACHIEVEMENTS]
            self.lengths[index] = self.returns[index] = self.intrinsic_returns[index] = 0
        self.episode_count += len(records)
        self._recent_records += records
        return records

    def compute_crafter_score(self) -> float:
        """The benchmark's score over all episodes, in percent: a geometric mean that favours rare achievements."""
        return float(np.expm1(np.log1p(100 * self.unlock_counts / max(self.episode_count, 1)).mean()))

    def pop_charts(self) -> dict[str, float]:
        """TensorBoard scalars of the episodes that ended since the last call. The first is the main result."""
        records, self._recent_records = self._recent_records, []
        if not records:
            return {}
        summary = summarize_episodes(records)
        charts = {f"charts/{name}": value for name, value in summary.items() if name.endswith("success_rate")}
        if not charts:
            charts["charts/achievements"] = summary["achievements_per_episode"]
            charts["charts/crafter_score"] = self.compute_crafter_score()
            charts |= {f"achievements/{name}": rate for name, rate in summary["achievement_rates"].items()}
        names = CHART_NAMES | {name: name for name in self.term_returns}
        return charts | {f"charts/{name}": float(np.mean([row[key] for row in records])) for key, name in names.items()}
