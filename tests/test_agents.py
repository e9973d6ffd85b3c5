"""Loading, watching and exporting agents."""

import gc
import json
import weakref
from pathlib import Path

import enjoy
import imageio.v2 as imageio
import numpy as np
import pytest
from conftest import ROOM, ROOT, get_exit_message, resume_run

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_utils.agent import load_agent
from ellm_utils.evaluation import evaluate_policy
from ellm_utils.language_model import LanguageModel


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*")}


@pytest.mark.full_episodes
def test_the_shipped_agent_plays_well_and_guides(make_args, cache_dir):
    agent = load_agent(ROOT / "results/agent.pt", cache_dir=str(cache_dir), eval_episodes=4)
    assert agent.args.run_dir is None
    assert evaluate_policy(agent.args, agent.load_policy, cache_dir)["achievements_per_episode"] > 12
    checkpoint = str(ROOT / "results/agent.pt")
    args = make_args(
        script=finetune, checkpoint=checkpoint, task="place-table", guide_e=1, hidden_size=256, total_timesteps=600
    )
    finetune.main(args)
    episodes = list(map(json.loads, Path(args.run_dir, "episodes.jsonl").read_text().splitlines()))
    assert np.mean([episode["success_rate"] for episode in episodes]) > 0.5


def test_an_agent_steps_without_writing_or_asking(make_args, tmp_path, monkeypatch):
    ellm.main(args := make_args())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LanguageModel, "__init__", None)
    before = list_files(tmp_path), list_files(args.cache_dir)
    agent = load_agent(args.run_dir)
    assert "You see grass." in agent.caption and "chop grass" in agent.goals and len(agent.q_values) == 139
    best = max(agent.q_values, key=agent.q_values.get)
    assert agent.step() == best and agent.step("move_left") == "move_left" and agent.render().shape == (288, 288, 3)
    while not agent.done:
        agent.step()
    with pytest.raises(RuntimeError, match="reset"):
        agent.step()
    assert (list_files(tmp_path), list_files(args.cache_dir)) == before


def test_an_exported_agent_is_small_and_can_be_watched_and_guide(make_args, tmp_path, monkeypatch, capsys):
    summary = ellm.main(args := make_args(hidden_size=256, total_timesteps=400))
    monkeypatch.chdir(tmp_path)
    enjoy.main(enjoy.Args(Path(args.run_dir), export=Path("agent.pt")))
    assert Path("agent.pt").stat().st_size < 1.2e6
    assert str(tmp_path.parent).encode() not in Path("agent.pt").read_bytes()  # it holds the cache and the goals file
    with pytest.raises(SystemExit, match="exists already"):
        enjoy.main(enjoy.Args(Path(args.run_dir), export=Path("agent.pt")))
    capsys.readouterr()
    enjoy.main(enjoy.Args(Path("agent.pt"), eval_episodes=2))
    assert f"{summary['achievements_per_episode']:.2f} achievements" in capsys.readouterr().out
    with imageio.get_reader("video.mp4") as video:
        assert video.get_data(20).shape == (288, 800, 3)
    tuning = make_args("tuned", script=finetune, checkpoint="agent.pt", hidden_size=256, total_timesteps=8)
    assert finetune.main(tuning)["identity"]["guide"]["steps"] == 400
    Path("agent.pt").replace(Path(args.run_dir, "checkpoint.pt"))
    assert "exported agent" in get_exit_message(make_args(hidden_size=256, resume=True))


def test_an_exported_agent_holds_no_path_and_accepts_its_moved_home(make_args, home_file, tmp_path, monkeypatch):
    settings = dict(goals="oracle", goals_file=None, total_timesteps=200, eval_episodes=1)
    ellm_dqn_housekeep.main(args := make_args(script=ellm_dqn_housekeep, scene=str(home_file), **settings))
    monkeypatch.chdir(tmp_path)
    enjoy.main(enjoy.Args(Path(args.run_dir), export=Path("agent.pt")))
    assert str(tmp_path).encode() not in Path("agent.pt").read_bytes()
    moved = str(home_file.rename(tmp_path / "moved.toml"))
    with pytest.raises(SystemExit, match="--scene home.toml is missing"):
        load_agent("agent.pt")
    assert load_agent("agent.pt", scene=moved, cache_dir=args.cache_dir).goals == ["pick up mug"]
    resume_run(ellm_dqn_housekeep, args.run_dir, "--scene", moved)

    tuning = dict(
        script=finetune, checkpoint="agent.pt", task="rearrange", scene=moved, threshold=0.999, total_timesteps=4
    )
    assert finetune.main(make_args("tuned", eval_episodes=1, **tuning))["steps"] == 4
    Path(moved).write_text(ROOM.replace("start = [2, 2]", "start = [1, 2]"))
    assert "--scene" in get_exit_message(make_args("other", **tuning))


def test_an_agent_that_is_no_longer_used_is_freed(make_args):
    ellm.main(args := make_args(total_timesteps=4))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    reference = weakref.ref(agent.policy)
    agent.reset()
    gc.collect()
    assert reference() is None
