"""Loading, watching and exporting agents, and the files of format 1."""

import importlib
import json
import shutil
import sys
import tarfile
from pathlib import Path

import enjoy
import imageio.v2 as imageio
import numpy as np
import pytest
import report
import torch
from conftest import ROOT, SMALL_MODEL, get_exit_message, resume_run, run_script

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_utils.agent import load_agent
from ellm_utils.cache import SentenceEncoder
from ellm_utils.checkpoint import PRETRAINING_SCRIPTS, SCRIPTS, load_file, read_checkpoint
from ellm_utils.evaluation import evaluate_policy
from ellm_utils.language_model import LanguageModel


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Run directories named after their scripts, an answer cache and a results.json, all from the first release."""
    with tarfile.open(ROOT / "tests/data/format1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    monkeypatch.chdir(tmp_path / "old")


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*")}


def test_the_shipped_agent_plays_well_and_guides(make_args, cache_dir):
    agent = load_agent(ROOT / "results/agent.pt", cache_dir=str(cache_dir), eval_episodes=4)
    assert agent.args.run_dir is None
    assert evaluate_policy(agent.args, agent.load_policy, cache_dir)["achievements_per_episode"] > 12
    checkpoint = str(ROOT / "results/agent.pt")
    args = make_args(script=finetune, checkpoint=checkpoint, task="place-table", guide_e=1, hidden_size=256)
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
        assert video.get_data(20).shape == (288, 640, 3)
    tuning = make_args("tuned", script=finetune, checkpoint="agent.pt", hidden_size=256, total_timesteps=8)
    assert finetune.main(tuning)["identity"]["guide"]["steps"] == 400
    Path("agent.pt").replace(Path(args.run_dir, "checkpoint.pt"))
    assert "exported agent" in get_exit_message(make_args(hidden_size=256, resume=True))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_of_format_1_evaluates_as_before_and_resumes(format_1, cache_dir, name):
    script, expected = importlib.import_module(name), json.loads(Path(name, "summary.json").read_text())
    old = torch.load(Path(name, "checkpoint.pt"), weights_only=True)
    old_rows = old["replay"].flatten(0, 1).reshape(-1, old["replay"].shape[-1] // old["args"]["num_envs"])
    old_log = Path(name, "episodes.jsonl").read_text()
    summary = resume_run(script, name, "--cache-dir", cache_dir)
    expected.pop("captioner", None)  # its scattered frames are drawn in another order
    assert {key: summary[key] for key in expected} == expected

    steps, num_envs = expected["steps"], old["args"]["num_envs"]
    resume_run(script, name, "--total-timesteps", steps + num_envs)
    new = load_file(name)
    assert new["format_version"] == 2 and Path(name, "episodes.jsonl").read_text().startswith(old_log)
    assert new["statistics"]["lengths"].tolist() == [len(actions) + 1 for _, actions in old["games"]]
    obs = new["replay_buffer"]["filled_columns"][0]
    is_kept = np.arange(len(obs)) // num_envs != steps % len(obs) // num_envs
    assert torch.equal(obs[is_kept], old_rows[is_kept, : obs.shape[1]])
    assert load_agent(name).q_values


@pytest.mark.parametrize("name", ["ellm_dqn_crafter", "ellm_dqn_housekeep"])
def test_a_migrated_agent_gets_the_inputs_that_it_was_trained_on(format_1, name):
    """Its live episodes are played again, and their inputs compared with the last rows of its replay buffer."""
    checkpoint, agent = read_checkpoint(name), load_agent(name)
    num_envs, (obs, text, *_) = agent.args.num_envs, checkpoint["replay_buffer"]["filled_columns"]
    seed, actions = checkpoint["live_episodes"][0]
    inputs = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, arguments: inputs.append(arguments) if len(arguments) == 2 else None
    )
    agent.reset(seed)
    for action in actions[:-1]:
        agent.step(agent.envs.action_names[action])
    hook.remove()
    assert len(actions) > 20
    for age in range(1, 21):
        row = (checkpoint["progress"]["global_step"] - age * num_envs) % len(obs)
        assert torch.equal(inputs[-age][0][0], obs[row]) and torch.allclose(inputs[-age][1][0], text[row], atol=2e-3)


@pytest.mark.parametrize("name", PRETRAINING_SCRIPTS)
def test_a_checkpoint_of_format_1_serves_as_a_guide(format_1, cache_dir, name):
    task = "rearrange" if "housekeep" in name else "game"
    flags = f"--task {task} --total-timesteps 8 --num-envs 2 --buffer-size 20 --eval-episodes 1 --run-dir tuned"
    run_script(finetune, "--checkpoint", name, "--cache-dir", cache_dir, *flags.split())
    guide, old = load_file("tuned")["guide"], load_file(name)
    assert all(torch.equal(tensor, old["target_network"][key]) for key, tensor in guide["target_network"].items())


def test_results_and_runs_of_format_1_are_reported(format_1, capsys):
    reports = []
    for paths in (["results.json"], ["ellm_dqn_crafter", "ellm_dqn_housekeep", "rnd_dqn", "finetune_guided"]):
        report.main(report.Args(tuple(map(Path, paths))))
        reports.append(sorted(Path("report/report.md").read_text().splitlines()))
    assert reports[0] == reports[1] and r"| ellm\_dqn\_crafter | 1,400 | 1 | 0.75 |  | 1: 0.75 |" in reports[0]


def test_a_cache_of_format_1_serves_embeddings_but_no_scores(format_1, monkeypatch):
    envs = ellm_dqn_housekeep.make_envs(ellm_dqn_housekeep.Args(), 1)
    monkeypatch.setattr(SentenceEncoder, "model", None)
    facts = list(ellm_dqn_housekeep.get_facts(envs.reset()[1], envs.subjects))
    assert SentenceEncoder(ellm.Args.encoder, "cache").embed(facts).shape == (28, 384)
    llm = LanguageModel(SMALL_MODEL, cache_dir="cache")
    ellm_dqn_housekeep.score_goals(llm, envs.objects, envs.places)
    assert llm.query_count == 4 + 4 + 8 and llm.hit_count == 0


def test_a_result_of_format_1_keeps_its_settings_if_resuming_is_interrupted(format_1, cache_dir, monkeypatch):
    before = report.read_run(Path("ellm_dqn_crafter"))
    monkeypatch.setattr(ellm, "evaluate_policy", lambda *_, **__: sys.exit("interrupted"))
    with pytest.raises(SystemExit, match="interrupted"):
        resume_run(ellm, "ellm_dqn_crafter", "--eval-e", 1, "--cache-dir", cache_dir)
    assert report.read_run(Path("ellm_dqn_crafter")) | {"script_file": None} == before


def test_the_same_command_with_resume_finds_a_run_of_format_1(format_1, cache_dir):
    Path("runs").mkdir()
    directory = Path("ellm_dqn_crafter").rename("runs/crafter_llm_seed1_abcdef_20270101-000000")
    shutil.copy(directory / "goals.json", "goals.json")
    settings = json.loads((directory / "config.json").read_text())["args"]
    for steps in (1404, 1408):
        args = ellm.Args(**settings | dict(run_dir=None, resume=True, total_timesteps=steps, cache_dir=str(cache_dir)))
        summary = ellm.main(args)
        assert (summary["steps"], summary["args"]["grounding_threshold"]) == (steps, 1)
