"""Crafter's downstream tasks, as a wrapper that sets the reward and puts the current subgoals into `info`."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ellm_envs.crafter.state import ACHIEVEMENTS
from ellm_envs.crafter_names import ACTION_NAMES, RULES, SAME_ACTION
from ellm_envs.vector import Info, SimulatorWrapper
from ellm_utils.state import Stateful, cache_method

SKILLS = ("sleep", *(pair for pair in RULES if pair not in SAME_ACTION))


@dataclasses.dataclass
class Task:
    """A Crafter task. It is finished by its last subgoal, and only that is rewarded."""

    subgoals: tuple[str, ...]  # the first that is pending is shown; one that is listed twice must be done twice
    in_order: bool = False  # a subgoal counts only when it is the first that is pending
    finished: Callable[[Any, int], bool] | None = None  # another test of (envs, index), whenever the last one is done


def has_adjacent_plants(envs: Any, index: int) -> bool:
    plants = envs.get_plants(index)
    return any((x + 1, y) in plants or (x, y + 1) in plants for x, y in plants)


class TaskProgress(Stateful):
    """When a run first earned a reward, and its evaluations as [step, success rate]."""

    def __init__(self) -> None:
        self.first_reward_step = 0
        self.evaluations: list[list[float]] = []

    def record_rewards(self, rewards: np.ndarray, step: int) -> None:
        if not self.first_reward_step and rewards.max() > 0:
            self.first_reward_step = step

    def count_steps_since_reward(self, step: int) -> int:
        """The steps from the first reward to `step`, or 0 if there has been none."""
        return step - self.first_reward_step if self.first_reward_step else 0

    def summarize(self, task_name: str, results: dict[str, Any]) -> dict[str, Any]:
        """The final evaluation's `results`, with the earlier evaluations."""
        summary = results | {"evaluations": list(map(list, self.evaluations))}
        summary["steps_to_half_success"] = min((step for step, rate in self.evaluations if rate >= 0.5), default=None)
        if task_name == "game":
            summary["achievements_per_episode"] = round(results["success_rate"] * len(ACHIEVEMENTS), 2)
        return summary


class CrafterTask(SimulatorWrapper):
    """Adds `info["task_goals"]`, which holds a dict for each environment, with a weight of 1 for each subgoal.

    The same is `info["subgoals"]`, by which a pretrained ELLM agent replaces its own goals. Without a `task`, each new
    achievement earns 1, and the subgoals are the skills that are not yet shown. Such an agent has never had so many
    goals at once, so with `own_goals` that second key is then left out.
    """

    def __init__(self, env: Any, task: Task | None, own_goals: bool = True) -> None:
        super().__init__(env)
        self.task = task
        self.info_keys = ["task_goals"] if own_goals and not task else ["task_goals", "subgoals"]
        self.subgoals = np.array(task.subgoals if task else SKILLS, object)
        self.is_pending = np.ones((env.num_envs, len(self.subgoals)), bool)

    def state_dict(self) -> dict[str, Any]:
        return self.env.state_dict() | {"is_pending": self.is_pending}  # type: ignore[attr-defined]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.load_state_dict(state)  # type: ignore[attr-defined]
        self.is_pending[:] = np.asarray(state["is_pending"])

    @cache_method
    def list_subgoals(self, mask: bytes) -> dict[str, float]:
        """What is shown while the subgoals of `mask` are pending. After the last one, an unfinished task shows all."""
        goals = [*itertools.compress(self.subgoals, mask)]
        if self.task:
            goals = goals[:1] or [*self.task.subgoals]
        return dict.fromkeys(goals, 1.0)

    def add_subgoals(self, obs: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
        self.is_pending[info["step"] == 0] = True
        goals = np.array([self.list_subgoals(mask.tobytes()) for mask in self.is_pending])
        return obs, info | dict.fromkeys(self.info_keys, goals)

    def reset(self, **options: Any) -> tuple[np.ndarray, Info]:
        return self.add_subgoals(*self.env.reset(**options))

    def get_observation(self) -> tuple[np.ndarray, Info]:
        return self.add_subgoals(*self.unwrapped.get_observation())  # type: ignore[attr-defined]

    def record_action(self, index: int, name: str) -> bool:
        """Note an action that took effect, and return whether it finishes the task."""
        task, pending = self.task, self.is_pending[index].nonzero()[0]
        eligible = pending[:1] if task and task.in_order else pending
        self.is_pending[index, eligible[self.subgoals[eligible] == name][:1]] = False
        if not task or name != task.subgoals[-1]:
            return False
        return task.finished(self, index) if task.finished else name not in self.subgoals[self.is_pending[index]]

    def step(self, actions: Any) -> Any:
        unlocked_counts = self.games["unlocked_count"].copy()
        _, terminations, truncations = self.step_without_reset(actions)
        is_finished = np.zeros(self.num_envs, bool)
        for index in self.games["took_effect"].nonzero()[0]:
            name = ACTION_NAMES[self.games["action_name"][index]]
            is_finished[index] = self.record_action(index, SAME_ACTION.get(name, name))
        rewards = (is_finished if self.task else self.games["unlocked_count"] - unlocked_counts).astype(float)
        obs, *outcome, info = self.finish_step(rewards, terminations | is_finished, truncations & ~is_finished)
        truth = info["final_info"]["truth"]
        truth["success_rate"] = rewards if self.task else (truth["achievements"] > 0).mean(axis=1)
        return obs, *outcome, self.add_subgoals(obs, info)[1]
