"""Judging goals without training."""

import json
import types

import goal_quality
import pytest

import ellm_dqn_crafter as ellm
from ellm_utils.language_model import LanguageModel


def test_goals_are_judged_against_the_oracle(goals_file, cache_dir, tmp_path, monkeypatch, capsys):
    situation = dict(visible=["grass", "tree"], target="tree", carried=[], feelings=[])
    (path := tmp_path / "one.jsonl").write_text(
        json.dumps(situation | {"feasible": ["chop tree", "sleep", "mine coal", "eat cow"]})
    )
    monkeypatch.setattr(goal_quality, "SITUATIONS", path)
    goal_quality.main(goal_quality.Args(goals_file=str(goals_file), cache_dir=str(cache_dir), min_scores=(0.25, 0.9)))
    text = capsys.readouterr().out
    assert (
        'feasible: ["chop tree"]\n    not feasible: ["chop grass"]\n    missed: ["sleep", "mine coal", "eat cow"]'
        in text
    )
    assert "| 0.25 | 0.50 | 0.25 | 0 |" in text and "| 0.9 | 1.00 | 0.25 | 0 |" in text


def test_generation_makes_one_query_for_each_situation(cache_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LanguageModel, "backend", types.SimpleNamespace(chat=lambda *_: ("- sing", "stop")))
    goal_quality.main(goal_quality.Args(llm=str(tmp_path), ask="generate", count=3, cache_dir=str(cache_dir)))
    assert "| 0.00 | 0.00 | 3 |" in capsys.readouterr().out


def test_a_runs_situations_are_saved_but_over_no_file(make_args, goals_file, cache_dir, tmp_path):
    ellm.main(make_args(total_timesteps=8))
    args = goal_quality.Args(
        goals_file=str(goals_file), cache_dir=str(cache_dir), run=tmp_path / "run", save=tmp_path / "new", count=5
    )
    goal_quality.main(args)
    shipped = json.loads(goal_quality.SITUATIONS.read_text().splitlines()[0])
    assert [json.loads(line).keys() for line in args.save.read_text().splitlines()] == 5 * [
        {*shipped, *goal_quality.NUMBER_KEYS}
    ]
    with pytest.raises(SystemExit, match="File exists"):
        goal_quality.main(args)
