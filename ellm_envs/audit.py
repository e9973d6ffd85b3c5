"""The goal audit: what was suggested and rewarded, and how that compares with the ground truth."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ellm_envs.statistics import Record, measure_episodes
from ellm_envs.vector import Info

SAMPLE_PERIOD = 10  # evaluation steps between comparisons with the oracle


class GoalCounts:
    """For each goal, how often each event happened. Suggestions are sampled from one environment per iteration."""

    state_names = ("counts", "iteration")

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


class GoalAudit(GoalCounts):
    def __init__(self, match_goal: Callable[[str], np.ndarray], phrases: Sequence[str]) -> None:
        """`match_goal` gives a goal's reward for each of `phrases`. An environment may report no feasible ones."""
        super().__init__()
        self.match_goal, self.phrases = match_goal, phrases
        self.oracle_counts = np.zeros((2, 2))

    def check_goals(self, goals: Sequence[str], ground_goal: Callable[[str], tuple[int, Any]]) -> None:
        """Print the goals that can never pay, each with its nearest phrase, and exit if no goal can."""
        unmatched = [goal for goal in goals if not self.match_goal(goal).any()]
        for goal in unmatched:
            print(f"No caption matches {goal!r}; the nearest is {self.phrases[ground_goal(goal)[0]]!r}")
        if len(unmatched) == len(goals):
            sys.exit(f"error: no usable goal: {len(goals)} reach --min-score, and none of them matches a caption")

    def record(self, goals: Sequence[Any], info: Info, transition_captions: np.ndarray, rewards: np.ndarray) -> None:
        """Count one training step, whose `goals` were suggested for `info`."""
        for index in (rewards > 0).nonzero()[0].tolist():
            phrase = transition_captions[index]
            if self.phrases[phrase] in goals[index]:
                self.count([self.phrases[phrase]], "rewarded")
            else:
                self.count([goal for goal in goals[index] if self.match_goal(goal)[phrase]], "rewarded")
        index = self.sample_suggestions(goals)
        if "feasible" in info["truth"]:
            is_feasible: Any = self.match_feasible(goals[index], info["truth"]["feasible"][index]).any(axis=1)
            self.count([goal for goal, flag in zip(goals[index], is_feasible, strict=True) if flag], "feasible")

    def match_feasible(self, goals: Iterable[str], feasible: np.ndarray) -> np.ndarray:
        """Shape (goals, feasible phrases)."""
        return np.reshape([self.match_goal(goal) for goal in goals], (-1, len(self.phrases)))[:, feasible] > 0

    def compare_with_oracle(self, goals: Iterable[str], feasible: np.ndarray) -> None:
        matches = self.match_feasible(goals, feasible)
        self.oracle_counts += [[matches.any(axis=1).sum(), matches.any(axis=0).sum()], list(matches.shape)]

    def observe_evaluation(self, step: Any) -> None:
        is_sampled = step.is_live & (step.info["step"] % SAMPLE_PERIOD == 0) & ("feasible" in step.info["truth"])
        for index in is_sampled.nonzero()[0]:
            self.compare_with_oracle(step.decision.goals[index], step.info["truth"]["feasible"][index])

    def summarize(self) -> dict[str, Any]:
        precision, recall = (self.oracle_counts[0] / self.oracle_counts[1].clip(min=1)).round(3).tolist()
        goals = {
            goal: counts
            | {"matches": [self.phrases[index] for index in np.flatnonzero(self.match_goal(goal)).tolist()]}
            for goal, counts in self.counts.items()
        }
        return ({"goal_precision": precision, "goal_recall": recall} if self.oracle_counts.any() else {}) | {
            "goals": goals
        }


class HousekeepAudit(GoalCounts):
    def __init__(self, accepted_receptacles: np.ndarray | None) -> None:
        """`accepted_receptacles` is the model's mask of shape (objects, places), if the goals are a model's."""
        super().__init__()
        self.accepted = accepted_receptacles

    def record(self, goals: Sequence[Any], transition_captions: np.ndarray, rewards: np.ndarray) -> None:
        self.count(transition_captions[rewards > 0], "rewarded")
        self.sample_suggestions(goals)

    def measure(self, info: Info, index: int) -> Record:
        """Adds the share of the episode's objects that lie where the model says that they belong."""
        record = measure_episodes(info, index)
        if self.accepted is not None:
            places = info["truth"]["lies_on"][index]
            placed = (places >= 0).nonzero()[0]
            object_count = len(placed) + info["carried"][index].sum()
            record["model_success_rate"] = round(float(self.accepted[placed, places[placed]].sum() / object_count), 4)
        return record

    def summarize(self, envs: Any) -> dict[str, Any]:
        """Adds how often the model accepts a correct place, and rejects a wrong one, in the homes that `envs` plays."""
        if self.accepted is None:
            return {"goals": self.counts}
        pairs = [
            (place in home.correct[name], self.accepted[envs.objects.index(name), envs.places.index(place)])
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
