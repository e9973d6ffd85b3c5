"""The PPO example on a small game of its own, in which every verb can be tried on every object.

    python examples/ellm_ppo_room.py --seed 1
    python examples/ellm_ppo_room.py --seed 1 --goals novelty

Most actions are nonsense here, such as "read the bread", so a reward for novelty distracts from the task. Half of the
sensible actions are not part of the task either, and finishing it ends their bonuses.
"""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import tyro

from ellm_utils.cli import require_defaults

example: Any = importlib.import_module(f"{__package__}.ellm_ppo_minigrid" if __package__ else "ellm_ppo_minigrid")

OBJECTS = ("bread", "water", "book", "door", "candle", "guitar", "shirt", "ball")
VERBS = ("eat", "drink", "read", "open", "light", "play", "wear", "throw")  # each object's own, in the same order
MOVE_ON = len(VERBS)  # the last action
TASK_SIZE = 4  # the task is to give each of the first objects its own verb


class Room(gym.Env):
    """A ring of objects. The observation is the object faced, and the verbs that were tried on it."""

    observation_space = gym.spaces.Box(0, 1, (len(OBJECTS) + len(VERBS),))
    action_space: gym.Space = gym.spaces.Discrete(len(VERBS) + 1)

    def get_observation(self) -> np.ndarray:
        return np.float32([*np.eye(len(OBJECTS))[self.position], *self.was_tried[self.position]])  # type: ignore

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = 0
        self.was_tried = np.zeros((len(OBJECTS), len(VERBS)), bool)
        return self.get_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if action == MOVE_ON:
            self.position = (self.position + 1) % len(OBJECTS)
        else:
            self.was_tried[self.position, action] = True
        is_solved = bool(self.was_tried.diagonal()[:TASK_SIZE].all())
        return self.get_observation(), float(is_solved), is_solved, False, {}


def get_faced_object(obs: np.ndarray) -> str:
    return OBJECTS[obs[: len(OBJECTS)].argmax()]


def caption_state(obs: np.ndarray) -> list[str]:
    return [f"You see the {get_faced_object(obs)}."]


def caption_transition(obs: np.ndarray, action: int, next_obs: np.ndarray) -> str | None:
    return None if action == MOVE_ON else f"{VERBS[action]} the {get_faced_object(obs)}"


def make_env(args: Any, add_reward: Callable[[gym.Env], gym.Env] | None = None) -> gym.Env:
    env = gym.wrappers.TimeLimit(Room(), 30)
    return add_reward(env) if add_reward else env


@dataclasses.dataclass
class Args(example.Args):
    """Train PPO in a room of eight objects, with ELLM's reward added to the task's own."""

    exp_name: str | None = "room"  # names the run directory


def main(args: Args) -> dict[str, Any]:
    require_defaults(args, "env_id capture_video", "is an option of ellm_ppo_minigrid.py")
    with mock.patch.multiple(
        example, caption_state=caption_state, caption_transition=caption_transition, make_env=make_env
    ):
        return example.main(args)


if __name__ == "__main__":
    main(tyro.cli(Args))
