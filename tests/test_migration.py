"""Run directories, exported agents, results and caches that earlier releases wrote."""

import importlib
import json
import random
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import apt_dqn
import numpy as np
import pytest
import report
import torch
from conftest import ROOT, SMALL_MODEL, get_exit_message, limit_episodes, read_replay, resume_run, run_script

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_envs.crafter_names import PHRASES
from ellm_utils.agent import load_agent
from ellm_utils.cache import SentenceEncoder
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.language_model import LanguageModel
from ellm_utils.run import Run

PRETRAINING_RUNS = [
    "ellm_dqn_crafter",
    "ellm_dqn_housekeep",
    "ellm_learned_captioner",
    "rnd_dqn",
    "apt_dqn",
    "noveld_dqn",
]
RUNS = [(version, name) for version in (1, 2) for name in (*PRETRAINING_RUNS, "finetune_guided")]
RUNS.append((2, "finetune_housekeep"))


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """Each format's run directories, which are named after their scripts. Format 2 also has their exported agents."""
    directory = tmp_path_factory.mktemp("formats")
    for version in (1, 2):
        with tarfile.open(ROOT / f"tests/data/format{version}.tar.xz") as archive:
            archive.extractall(directory / str(version), filter="data")
    return directory


@pytest.fixture
def enter_format(archives, tmp_path, monkeypatch):
    return lambda version: monkeypatch.chdir(shutil.copytree(archives / str(version), tmp_path / "old"))


def read_json(*parts):
    return json.loads(Path(*parts).read_text())


def load_unmigrated(name):
    return torch.load(Path(name, "checkpoint.pt"), weights_only=True)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_a_run_evaluates_as_before_and_resumes_with_all_that_it_learned(
    enter_format, cache_dir, monkeypatch, version, name
):
    enter_format(version)
    old, expected, old_log = (
        load_unmigrated(name),
        read_json(name, "summary.json"),
        Path(name, "episodes.jsonl").read_text(),
    )
    script, num_envs, steps = importlib.import_module(old["script"]), old["args"]["num_envs"], expected["steps"]
    summary = resume_run(script, name, "--cache-dir", cache_dir)
    # The goal audit now leaves out achieved goals, and format 1 drew the captioner's scattered frames in another order.
    for key in expected.keys() - {"args", "identity", "goal_precision", "goal_recall", "captioner"}:
        assert summary[key] == expected[key], key

    migrated = read_checkpoint(name)
    torch.testing.assert_close(list(migrated["q_network"].values()), list(old["q_network"].values()), atol=0, rtol=0)
    monkeypatch.setattr(script, "audit_scattered_play", mock.Mock(), raising=False)
    monkeypatch.setattr(Run, "evaluate", lambda run, *_, **__: run.finish_training() or sys.exit("trained"))
    with pytest.raises(SystemExit, match="trained"):
        resume_run(script, name, "--total-timesteps", steps + num_envs)
    new = load_unmigrated(name)
    assert new["format_version"] == 3 and Path(name, "episodes.jsonl").read_text().startswith(old_log)
    assert (
        new.get("scores") == old.get("scores") and new["optimizer"]["state"].keys() >= old["optimizer"]["state"].keys()
    )
    for index, state in old["optimizer"]["state"].items():
        assert 0 <= new["optimizer"]["state"][index]["step"] - state["step"] <= 1

    obs = read_replay(name)[0].flatten(1)
    if version == 1:
        old_obs = old["replay"].reshape(-1, old["replay"].shape[-1] // num_envs)[:, : obs.shape[1]]
    else:
        old_obs = old["replay_buffer"]["filled_columns"][0]
    is_kept = np.arange(len(old_obs)) // num_envs != steps % len(obs) // num_envs
    assert torch.equal(obs[: len(old_obs)][is_kept], old_obs[is_kept])
    if version == 1:  # its live episodes are truncated
        terminations, truncations = read_replay(name)[4:]
        assert (terminations | truncations)[np.arange(steps - num_envs, steps) % len(obs)].all()


@pytest.mark.parametrize("name", [name for version, name in RUNS if version == 2])
def test_an_exported_agent_of_format_2_has_the_same_q_values(enter_format, cache_dir, name):
    enter_format(2)
    agent = load_agent(f"{name}.pt", cache_dir=str(cache_dir))
    for action, q_value in read_json("q_values.json")[name]:
        assert max(agent.q_values.values()) == pytest.approx(q_value, abs=1e-5)
        agent.step(action)


@pytest.mark.parametrize("name", ["ellm_dqn_crafter", "ellm_dqn_housekeep"])
def test_an_agent_of_format_1_gets_the_inputs_that_it_was_trained_on(enter_format, cache_dir, name):
    """One of its live episodes is played again, and the inputs are compared with the last rows of its replay buffer."""
    enter_format(1)
    old, agent, (obs, text, *_) = load_unmigrated(name), load_agent(name, cache_dir=str(cache_dir)), read_replay(name)
    seed, actions = old["games"][0]
    agent.reset(seed)
    inputs = []
    agent.policy.target_network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    for action in actions[:-1]:
        agent.step(agent.envs.action_names[action])
    assert len(actions) > 20
    for age in range(1, 21):
        row = (old["progress"]["step"] - age * agent.args.num_envs) % len(obs)
        assert np.array_equal(inputs[-age].obs[0], obs[row]) and np.allclose(inputs[-age].text[0], text[row], atol=2e-3)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in (1, 2) for name in PRETRAINING_RUNS])
def test_a_checkpoint_or_exported_agent_guides(enter_format, cache_dir, monkeypatch, version, name):
    enter_format(version)
    limit_episodes(monkeypatch, 3)
    task = "rearrange" if "housekeep" in name else "game"
    flags = f"--task {task} --total-timesteps 8 --num-envs 2 --buffer-size 20 --eval-episodes 1 --run-dir tuned"
    run_script(
        finetune, "--checkpoint", f"{name}.pt" if version == 2 else name, "--cache-dir", cache_dir, *flags.split()
    )
    weights, expected = (
        read_checkpoint("tuned")["guide_policy"]["target_network"],
        load_unmigrated(name)["target_network"],
    )
    torch.testing.assert_close(list(weights.values()), list(expected.values()), atol=0, rtol=0)


def test_a_removed_feature_is_named_in_one_line(enter_format, cache_dir, monkeypatch, capsys):
    enter_format(2)
    limit_episodes(monkeypatch, 3)
    resume_run(ellm, "ellm_dqn_crafter", "--cache-dir", cache_dir)
    assert capsys.readouterr().err.count("goes on without --stock-reward,") == 1


@pytest.mark.parametrize("version", [1, 2])
def test_apt_keeps_its_encoders_and_their_optimizer_state(enter_format, cache_dir, monkeypatch, capsys, version):
    enter_format(version)
    limit_episodes(monkeypatch, 3)
    old, steps = read_checkpoint("apt_dqn"), read_json("apt_dqn", "summary.json")["steps"]
    resume_run(apt_dqn, "apt_dqn", "--total-timesteps", steps + 1, "--cache-dir", cache_dir)
    assert capsys.readouterr().err.count("goes on without APT's contrastive loss,") == 1

    new = read_checkpoint("apt_dqn")
    names = [name for name in new["intrinsic_reward"] if name.endswith((".weight", ".bias"))]
    for index, name in enumerate(names):
        assert (new["bonus_optimizer"]["state"][index]["step"] > 1) == (".encoder." in name)
        if ".encoder." in name:
            assert torch.allclose(new["intrinsic_reward"][name], old["intrinsic_reward"][name], atol=0.01)


def rewrite_run(name, **changes):
    """Change the `args` or the `identity` in a stored run's checkpoint and config.json."""
    checkpoint, config = load_unmigrated(name), read_json(name, "config.json")
    for key, values in changes.items():
        checkpoint[key] |= values
        config[key] |= values
    torch.save(checkpoint, Path(name, "checkpoint.pt"))
    Path(name, "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("flag", "name"), [("renewal", "ellm_goal_renewal"), ("blind_spot_reward", "ellm_blind_spots")]
)
def test_a_run_with_a_feature_that_moved_belongs_to_its_extension(enter_format, cache_dir, flag, name):
    enter_format(2)
    rewrite_run("ellm_dqn_crafter", args={flag: 0.3})
    assert getattr(load_agent("ellm_dqn_crafter", cache_dir=str(cache_dir)).args, flag) == 0.3
    assert f"run {name}.py" in get_exit_message(ellm.Args(resume=True, run_dir="ellm_dqn_crafter"))
    summary = resume_run(
        importlib.import_module(name), "ellm_dqn_crafter", "--total-timesteps", 902, "--cache-dir", cache_dir
    )
    assert summary["args"][flag] == 0.3


def test_a_shuffled_run_keeps_its_permutation(enter_format):
    enter_format(2)
    rewrite_run("ellm_dqn_crafter", args={"shuffle_scores": True})
    goals = read_checkpoint("ellm_dqn_crafter")["scores"]["You see tree."]
    assert goals[random.Random(1).sample(PHRASES, len(PHRASES))[PHRASES.index("chop tree")]] == 0.97


def test_todays_script_never_stands_in_for_an_edited_copy_of_format_2(enter_format):
    enter_format(2)
    rewrite_run("ellm_dqn_crafter", identity={"code": ["12345678"]})
    with pytest.raises(SystemExit, match="--script"):
        load_agent("ellm_dqn_crafter")


def test_results_and_runs_of_format_1_are_reported(enter_format):
    enter_format(1)
    reports = []
    for paths in (["results.json"], ["ellm_dqn_crafter", "ellm_dqn_housekeep", "rnd_dqn", "finetune_guided"]):
        report.main(report.Args(tuple(map(Path, paths))))
        reports.append(sorted(Path("report/report.md").read_text().splitlines()))
    assert reports[0] == reports[1] and r"| ellm\_dqn\_crafter | 1,400 | 1 | 0.75 |  | 1: 0.75 |" in reports[0]
    results = report.read_results((Path("results.json"), Path("ellm_dqn_crafter")))[0]
    assert len(report.pool_runs(results)) == 4


def test_runs_of_format_2_are_reported(enter_format):
    enter_format(2)
    assert len(report.pool_runs(report.read_results((Path(),))[0])) == 8


def test_a_cache_of_format_1_serves_embeddings_but_no_scores(enter_format, monkeypatch):
    enter_format(1)
    envs = ellm_dqn_housekeep.make_envs(ellm_dqn_housekeep.Args(), 1)
    monkeypatch.setattr(SentenceEncoder, "model", None)
    facts = list(ellm_dqn_housekeep.get_facts(envs.reset()[1], envs.subjects))
    assert SentenceEncoder(ellm.Args.encoder, "cache").embed(facts).shape == (28, 384)
    llm = LanguageModel(SMALL_MODEL, cache_dir="cache")
    ellm_dqn_housekeep.score_goals(llm, envs.objects, envs.places)
    assert llm.query_count == 4 + 4 + 8 and llm.hit_count == 0


def test_a_result_of_format_1_keeps_its_settings_if_resuming_is_interrupted(enter_format, cache_dir, monkeypatch):
    enter_format(1)
    before = report.read_run(Path("ellm_dqn_crafter"))
    monkeypatch.setattr(ellm, "load_policy", lambda *_, **__: sys.exit("interrupted"))
    with pytest.raises(SystemExit, match="interrupted"):
        resume_run(ellm, "ellm_dqn_crafter", "--eval-e", 1, "--cache-dir", cache_dir)
    assert report.read_run(Path("ellm_dqn_crafter")) == before


@pytest.mark.parametrize("version", [1, 2])
def test_the_same_command_with_resume_finds_its_run(enter_format, cache_dir, monkeypatch, version):
    enter_format(version)
    limit_episodes(monkeypatch, 3)
    Path("runs").mkdir()
    directory = Path("ellm_dqn_crafter").rename("runs/crafter_llm_seed1_abcdef_20270101-000000")
    shutil.copy(directory / "goals.json", "goals.json")
    flags = {name: value for name, value in read_checkpoint(directory)["args"].items() if hasattr(ellm.Args, name)}
    steps = flags["total_timesteps"] + 4
    args = ellm.Args(**flags | dict(run_dir=None, resume=True, total_timesteps=steps, cache_dir=str(cache_dir)))
    assert ellm.main(args)["steps"] == read_json(directory, "summary.json")["steps"] == steps
