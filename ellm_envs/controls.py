"""Experimental controls that damage what ELLM depends on: the facts about actions, and the model's answers."""

import itertools
import random
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ellm_envs.vector import Info, SimulatorWrapper


class CaptionNoise(SimulatorWrapper):
    """Reports some actions wrongly in `info["action"]`, so that they lose their caption or gain one."""

    def __init__(self, env: Any, false_negatives: float, false_positives: float) -> None:
        super().__init__(env)
        self.false_negatives = false_negatives
        self.false_positives = false_positives

    def add_noise(self, info: Info, draws: np.ndarray) -> None:
        action = info["action"]
        had_caption = action["took_effect"] | (action["aimed"] & ~action["has_rule"])
        is_lost = had_caption & (draws < self.false_negatives)
        is_invented = ~had_caption & (draws < self.false_positives) & ~np.isin(action["name"], self.unnamed_actions)
        took_effect = action["took_effect"] & ~is_lost | is_invented
        info["action"] = action | {"took_effect": took_effect, "has_rule": action["has_rule"] | is_lost}

    @property
    def unnamed_actions(self) -> list[int]:
        """The no-op and the moves, which never have a caption."""
        return [0, *self.moves]

    def step(self, actions: Any) -> Any:
        obs, *outcome, info = self.env.step(actions)
        # The noise is a function of the games' states, so a resumed run draws the same.
        seed = zlib.crc32(info["step"].tobytes() + self.episode_counts.tobytes() + self.seed_bytes.tobytes())
        draws = np.random.default_rng(seed).random(self.num_envs)
        self.add_noise(info, draws)
        self.add_noise(info["final_info"], draws)
        return obs, *outcome, info


def add_caption_noise(envs: Any, false_negatives: float, false_positives: float) -> Any:
    return CaptionNoise(envs, false_negatives, false_positives) if false_negatives or false_positives else envs


def shuffle_goals(scores: dict[str, dict[str, float]], phrases: Sequence[str], seed: int) -> None:
    """Replace each goal by another goal or phrase, in place and alike for every situation."""
    texts = list(dict.fromkeys(itertools.chain(phrases, *scores.values())))
    substitutes = dict(zip(texts, random.Random(seed).sample(texts, len(texts)), strict=True))
    for situation, goals in scores.items():
        scores[situation] = {substitutes[goal]: score for goal, score in goals.items()}
