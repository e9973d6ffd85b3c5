"""Random play from scattered situations, which shows rare things far more often than play from the usual start."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ellm_envs.crafter_names import ACTIONS, THINGS, VERBS
from ellm_envs.vector import Info
from ellm_utils.evaluation import get_world_seeds

FRAMES_PER_WORLD = 200
SCATTER_PERIOD = 10  # steps
FIRST_WORLD = 2**31  # far beyond the worlds of training and evaluation
# Whether each of the 139 actions has each thing as its noun. Shape (actions, things).
NAMES_THING = np.array([[name.partition(" ")[2] == thing for thing in THINGS] for name in ACTIONS["verb-noun"]])


def play_scattered(envs: Any, seed: int, evaluation: bool = False) -> Iterator[tuple[np.ndarray, Info]]:
    """Reset `envs`, and yield `obs` and `info` of one world each. About a third of the actions name the thing faced."""
    envs.reset(seed=get_world_seeds(seed, range(FIRST_WORLD, FIRST_WORLD + envs.num_envs), evaluation))
    rng = np.random.default_rng([seed, evaluation])
    is_move = np.isin(np.arange(len(NAMES_THING)), envs.moves)
    for step in range(FRAMES_PER_WORLD):
        if step % SCATTER_PERIOD == 0:
            envs.scatter()
            obs, info = envs.get_observation()
        else:
            is_aimed = info["target"] @ NAMES_THING.T  # (num_envs, actions)
            weights = 0.5 / len(is_move) + 0.15 * is_move / is_move.sum() + 0.35 * is_aimed / len(VERBS)
            obs, *_, info = envs.step((weights / rng.exponential(size=weights.shape)).argmax(axis=1))
        yield obs, info
