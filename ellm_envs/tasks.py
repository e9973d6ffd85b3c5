"""Downstream tasks, as wrappers that set the reward and put the current subgoals into `info`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ellm_envs.crafter.state import ACHIEVEMENTS
from ellm_envs.crafter_names import ACTION_NAMES, PHRASES, RULES
from ellm_envs.vector import Info, SimulatorWrapper

SAME_ACTION = {"make crafting table": "place crafting table", "eat cow": "attack cow"}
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


class TaskProgress:
    """When a run first earned a reward, and its evaluations as [step, success rate]."""

    state_names = ("first_reward_step", "evaluations")

    def __init__(self) -> None:
        self.first_reward_step = 0
        self.evaluations: list[list[float]] = []

    def record_rewards(self, rewards: np.ndarray, step: int) -> None:
        if not self.first_reward_step and rewards.max() > 0:
            self.first_reward_step = step

    def summarize(self, task_name: str, success_rate: float) -> dict[str, Any]:
        summary: dict[str, Any] = {"evaluations": list(map(list, self.evaluations))}
        summary["steps_to_half_success"] = min((step for step, rate in self.evaluations if rate >= 0.5), default=None)
        if task_name == "game":
            summary["achievements_per_episode"] = round(success_rate * len(ACHIEVEMENTS), 2)
        return summary


class TaskWrapper(SimulatorWrapper):
    """Adds `info["subgoals"]`, with a tuple of phrases for each environment."""

    def list_subgoals(self, info: Info) -> list[tuple[str, ...]]:
        raise NotImplementedError

    def add_subgoals(self, obs: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
        info["subgoals"] = np.fromiter(self.list_subgoals(info), object)
        return obs, info

    def reset(self, **options: Any) -> tuple[np.ndarray, Info]:
        return self.add_subgoals(*self.env.reset(**options))

    def get_observation(self) -> tuple[np.ndarray, Info]:
        return self.add_subgoals(*self.unwrapped.get_observation())  # type: ignore[attr-defined]


class CrafterTask(TaskWrapper):
    """Without a `task`, each new achievement pays 1, and the subgoals are the skills not yet shown."""

    state_names = ("is_pending",)
    phrases = PHRASES

    def __init__(self, env: Any, task: Task | None) -> None:
        super().__init__(env)
        self.task = task
        self.subgoals = np.array(task.subgoals if task else SKILLS, object)
        self.is_pending = np.ones((env.num_envs, len(self.subgoals)), bool)

    def list_subgoals(self, info: Info) -> list[tuple[str, ...]]:
        self.is_pending[info["step"] == 0] = True
        pending = [tuple(self.subgoals[mask].tolist()) for mask in self.is_pending]
        return [goals[:1] or self.task.subgoals for goals in pending] if self.task else pending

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


class RearrangeTask(TaskWrapper):
    """Housekeep's true reward, with the oracle's goals as subgoals. `info["subgoal_targets"]` masks what they name."""

    state_names = ("seen_places", "lies_on")

    def __init__(self, env: Any, has_memory: bool) -> None:
        """With `has_memory`, an object that was seen misplaced stays a subgoal when it is out of view."""
        super().__init__(env)
        self.has_memory, self.lies_on = has_memory, np.full((env.num_envs, len(env.objects)), -1)
        rows = [[f"pick up {name}", *(f"place {name} on {place}" for place in env.places)] for name in env.objects]
        self.phrase_table = np.array(rows, object)
        self.phrases = tuple(self.phrase_table.ravel())
        self.seen_places = np.zeros((env.num_envs, len(env.places)), bool)

    def list_subgoals(self, info: Info) -> list[tuple[str, ...]]:
        self.seen_places[info["step"] == 0] = False
        self.seen_places |= info["visible"][:, : len(self.places)]
        correct, held = info["truth"]["correct"], info["carried"].argmax(axis=1)
        is_holding = info["carried"].any(axis=1, keepdims=True)
        is_remembered = self.has_memory & (info["lies_on"] < 0) & ~info["carried"] & (info["step"] > 0)[:, None]
        self.lies_on = np.where(is_remembered, self.lies_on, info["lies_on"])
        is_correct = np.take_along_axis(correct, self.lies_on[..., None], axis=2)[..., 0]
        info["is_placed"] = (self.lies_on >= 0) & is_correct
        picks = (self.lies_on >= 0) & ~is_correct & ~is_holding
        placements = correct[self.all_indices, held] & self.seen_places & is_holding
        info["subgoal_targets"] = np.hstack([placements, picks])
        candidates = np.hstack([self.phrase_table[held, 1:], np.broadcast_to(self.phrase_table[:, 0], picks.shape)])
        return [tuple(row[mask].tolist()) for row, mask in zip(candidates, info["subgoal_targets"], strict=True)]

    def step(self, actions: Any) -> Any:
        obs, *outcome, info = self.env.step(actions)
        return obs, *outcome, self.add_subgoals(obs, info)[1]
