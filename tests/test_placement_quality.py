"""Scoring Housekeep's places, and measuring those scores."""

from types import SimpleNamespace

import numpy as np
import placement_quality
import pytest

import ellm_dqn_housekeep as ellm
from ellm_utils.language_model import LanguageModel


def test_a_place_scores_by_its_room_its_furniture_and_its_purpose():
    table = {"mug: kitchen": 0.8, "mug: garage": 0.2, "mug: shelf": 0.01, "mug: sink": 0.16, "mug: attic box": 0.01}
    table |= {"shelf: storage": 1, "sink: storage": 0.5, "attic box: storage": 1}

    def score_batch(prompts, words):
        return np.log([[table[prompt.splitlines()[-1] + word] for word in words] for prompt in prompts])

    llm = LanguageModel("stand-in")
    llm.score_batch = score_batch
    scores = ellm.score_goals(llm, ["mug"], ["garage shelf", "kitchen shelf", "kitchen sink", "attic box"])
    assert scores == {"mug": {"kitchen shelf": 1, "garage shelf": 0.25, "attic box": 0.25, "kitchen sink": 0.12}}


def test_average_precision_is_taken_within_each_room_that_has_a_correct_place():
    votes = {"kitchen shelf": 6, "kitchen sink": 5, "kitchen table": 9, "garage shelf": 10, "lobby table": 2}
    scores = {"mug": {"shelf": 1, "sink": 0.5, "table": 0.1}}
    precision = placement_quality.compute_mean_average_precision(scores, {("mug", p): n for p, n in votes.items()})
    assert precision == pytest.approx(((1 + 2 / 3) / 2 + 1) / 2)


def test_the_reference_ranking_is_the_same_for_every_object():
    votes = {("mug", "kitchen shelf"): 6, ("mug", "garage shelf"): 9, ("hat", "garage shelf"): 5}
    votes |= {("hat", "kitchen shelf"): 7, ("hat", "kitchen sink"): 0}
    assert placement_quality.score_by_frequency(votes) == dict.fromkeys(["mug", "hat"], {"shelf": 0.75, "sink": 0})


def test_the_references_are_a_random_and_the_commonest_place():
    home = SimpleNamespace(places=("a", "b", "b", "c", "d"), correct={"mug": {"a"}, "hat": {"b", "c"}})
    scores = {"mug": dict(a=1, b=0.8, c=0, d=0), "hat": dict(a=0, b=1, c=0, d=0)}
    votes = {("cup", "c"): 7, ("pen", "c"): 6, ("cup", "d"): 10, ("pen", "d"): 5}
    assert placement_quality.measure_home(home, scores, votes) == [0.75, 0.375, 0.5]
