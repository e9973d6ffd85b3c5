"""The goal audit: what was suggested and rewarded, and how that compares with the ground truth."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ellm_envs.statistics import Record, measure_episodes
from ellm_envs.vector import Info
from ellm_utils.cli import require
from ellm_utils.state import Stateful

PROBE_STEPS = 200  # of random play, to find captions that are no action's name
SAMPLE_PERIOD = 10  # evaluation steps between comparisons with the oracle


class GoalCounts(Stateful):
    """For each goal, how often each event happened. Suggestions are sampled from one environment per iteration."""

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {}
        self.iteration = 0

    def count(self, goals: Iterable[str], event: str) -> None:
        for goal in goals:
            counts = self.counts.setdefault(goal, {})
            counts[event] = counts.get(event, 0) + 1

    def sample_suggestions(self, goals: Sequence[Iterable[str]]) -> int:
        """Count the goals of the next environment in turn, and return its index."""
        self.iteration += 1
        index = self.iteration % len(goals)
        self.count(goals[index], "suggested")
        return index


def collect_captions(envs: Any, caption_transitions: Callable) -> set[str]:
    """The transition captions that occur in random play. `envs` are restored afterwards."""
    rng, captions, state = np.random.default_rng(0), set(), envs.state_dict()
    for actions in rng.integers(len(envs.action_names), size=(PROBE_STEPS, envs.num_envs)):
        captions.update(caption_transitions(envs.step(actions)[4]["final_info"]))
    envs.load_state_dict(state)
    return captions - {None}


class GoalAudit(GoalCounts):
    def __init__(self, agent: Any, phrases: Sequence[str]) -> None:
        """`agent.matcher` compares goals with captions. `phrases` name the columns of the oracle's mask."""
        super().__init__()
        self._agent, self._match, self._phrases = agent, agent.matcher.match, phrases
        self._matches: dict[str, np.ndarray] = {}
        self._oracle_counts = np.zeros((2, 2))

    def match_goal(self, goal: str) -> np.ndarray:
        """The goal's match with each phrase."""
        if goal not in self._matches:
            self._matches[goal] = np.array([self._match(goal, phrase) for phrase in self._phrases])
        return self._matches[goal]

    def check_goals(self, caption_transitions: Callable) -> None:
        """Print each goal that matches no known caption, with its nearest phrase. Exit if no goal matches."""
        agent = self._agent
        agent(*agent.envs.get_observation())  # a table that grows gets its first answers
        scores = (item for goals in agent.scores.values() for item in goals.items())
        goals = sorted({goal for goal, score in scores if score >= agent.args.min_score})
        unmatched = [goal for goal in goals if not self.match_goal(goal).any()]
        captions = collect_captions(agent.envs, caption_transitions) if unmatched else set()
        unmatched = [goal for goal in unmatched if not any(self._match(goal, caption) for caption in captions)]
        for goal in unmatched:
            nearest = max(self._phrases, key=functools.partial(agent.matcher.encoder.compute_cosine, goal))
            print(f"No caption matches {goal!r}; the nearest is {nearest!r}")
        message = f"no usable goal: {len(goals)} reach --min-score, and none of them matches a caption"
        require(len(unmatched) < len(goals), message)

    def record(self, goals: Sequence[Any], info: Info, transition_captions: list, rewards: np.ndarray) -> None:
        """Count one training step, whose `goals` were suggested for `info`."""
        for index in np.flatnonzero(rewards > 0).tolist():
            if caption := transition_captions[index]:  # an edited reward may need none
                self.count(heapq.nlargest(1, goals[index], lambda goal: self._match(goal, caption)), "rewarded")
        index = self.sample_suggestions(goals)
        if "feasible" in info["truth"]:
            is_feasible: Any = self.match_feasible(goals[index], info["truth"]["feasible"][index]).any(axis=1)
            self.count([goal for goal, flag in zip(goals[index], is_feasible, strict=True) if flag], "feasible")

    def match_feasible(self, goals: Iterable[str], feasible: np.ndarray) -> np.ndarray:
        """Shape (goals, feasible phrases)."""
        return np.reshape([self.match_goal(goal) for goal in goals], (-1, len(self._phrases)))[:, feasible] > 0

    def compare_with_oracle(self, goals: Iterable[str], feasible: np.ndarray) -> None:
        matches = self.match_feasible(goals, feasible)
        self._oracle_counts += [[matches.any(axis=1).sum(), matches.any(axis=0).sum()], list(matches.shape)]

    def observe_evaluation(self, step: Any) -> None:
        is_sampled = step.is_live & (step.info["step"] % SAMPLE_PERIOD == 0) & ("feasible" in step.info["truth"])
        for index in is_sampled.nonzero()[0]:
            self.compare_with_oracle(step.decision.goals[index], step.info["truth"]["feasible"][index])

    def summarize(self) -> dict[str, Any]:
        precision, recall = (self._oracle_counts[0] / self._oracle_counts[1].clip(min=1)).round(3).tolist()
        goals = {
            goal: counts
            | {"matches": [self._phrases[index] for index in np.flatnonzero(self.match_goal(goal)).tolist()]}
            for goal, counts in self.counts.items()
        }
        return ({"goal_precision": precision, "goal_recall": recall} if self._oracle_counts.any() else {}) | {
            "goals": goals
        }


class HousekeepAudit(GoalCounts):
    def __init__(self, accepted: np.ndarray | None = None) -> None:
        """`accepted` is the model's mask of shape (objects, places), if the goals are a model's."""
        super().__init__()
        self._accepted = accepted

    def check_goals(self, envs: Any) -> None:
        """Exit if the model accepts the initial place of every object, as nothing would ever be a goal."""
        if self._accepted is not None:
            is_accepted = [
                self._accepted[envs.objects.index(name), envs.places.index(home.places[position[0]])]
                for home in (envs.homes[index] for index in envs.home_indices)
                for name, position in home.objects.items()
            ]
            require(
                not all(is_accepted),
                "each object starts in a place that reaches --min-score, so no object is misplaced",
            )

    def record(self, goals: Sequence[Any], transition_captions: list, rewards: np.ndarray) -> None:
        self.count(filter(None, itertools.compress(transition_captions, rewards > 0)), "rewarded")
        self.sample_suggestions(goals)

    def measure(self, info: Info, index: int) -> Record:
        """Adds the share of the episode's objects that lie where the model says that they belong."""
        record = measure_episodes(info, index)
        if self._accepted is not None:
            places = info["truth"]["lies_on"][index]
            placed = (places >= 0).nonzero()[0]
            object_count = len(placed) + info["carried"][index].sum()
            record["model_success_rate"] = round(float(self._accepted[placed, places[placed]].sum() / object_count), 4)
        return record

    def summarize(self, envs: Any) -> dict[str, Any]:
        """Adds how often the model accepts a correct place, and rejects a wrong one, in the homes that `envs` plays."""
        if self._accepted is None:
            return {"goals": self.counts}
        pairs = [
            (place in home.correct[name], self._accepted[envs.objects.index(name), envs.places.index(place)])
            for home in (envs.homes[index] for index in envs.home_indices)
            for name in home.objects
            for place in set(home.places)
        ]
        is_correct, is_accepted = np.array(pairs).T
        return {
            "match_accuracy": round(float(is_accepted[is_correct].mean()), 3),
            "mismatch_accuracy": round(float(1 - is_accepted[~is_correct].mean()), 3),
            "goals": self.counts,
        }
