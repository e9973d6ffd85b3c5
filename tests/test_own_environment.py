"""The MiniGrid example, and both ways of docs/own-environment.md as a reader follows them."""

import json
import re
import zipfile
from pathlib import Path

import ellm_ppo_minigrid as example
import ellm_ppo_room as room
import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from conftest import ROOT, SMALL_MODEL, assert_resume_changes_nothing, get_exit_message
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ellm_envs.adapter import GymnasiumAdapter
from ellm_utils.agent import import_script

PAGE = (ROOT / "docs/own-environment.md").read_text("utf-8")
WRAPPER_SECTION, WRAPPING, *DQN_BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def test_the_prompt_names_nothing_from_the_task():
    assert not re.search("key|door|box|goal|lock", example.PROMPT)
    assert not set(re.findall(r"\w+", example.PROMPT)) & set(room.OBJECTS)


@pytest.fixture
def make_example_args(tmp_path, cache_dir):
    settings = dict(total_timesteps=256, num_envs=2, eval_episodes=2, llm=SMALL_MODEL, cache_dir=str(cache_dir))
    return lambda script=example, **changes: script.Args(**settings | dict(run_dir=str(tmp_path / "run")) | changes)


@pytest.mark.slow
def test_the_example_trains_on_a_real_models_goals(make_example_args):
    example.main(args := make_example_args(capture_video=True))
    summary = json.loads(Path(args.run_dir, "summary.json").read_text())
    assert summary["steps"] == 256 and summary["success_rate"] < 1 and summary["goals"]["You see a key."]
    assert summary["llm_queries"] <= len(summary["goals"])
    assert "train/loss" in EventAccumulator(args.run_dir).Reload().Tags()["scalars"]
    with imageio.get_reader(Path(args.run_dir, "video.mp4")) as video:
        assert video.get_data(5).shape == (256, 256, 3)
    assert "is not empty" in get_exit_message(args)


def test_the_room_trains_on_a_goals_file_and_saves_its_model(make_example_args, goals_file):
    goals_file.write_text('\ufeff{"you see the  BREAD": {"Eat the bread": 1, "wear the bread": 0.1}}\r\n', "utf-8")
    summary = room.main(args := make_example_args(room, goals_file=str(goals_file), llm=room.Args.llm))
    assert summary["goals"]["You see the bread."] == ["eat the bread"] and summary["llm_queries"] == 0
    assert json.loads(Path(args.run_dir, "goals.json").read_text())["You see the bread."] == {"eat the bread": 1}
    assert "policy.pth" in zipfile.ZipFile(Path(args.run_dir, "model.zip")).namelist()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(env_id="MiniGrid-Nowhere-v0"), "MiniGrid-Nowhere"),
        (dict(env_id="CartPole-v1"), "not a MiniGrid environment"),
        (dict(threshold=2), "--threshold"),
        (dict(goals="none", goals_file="goals.json"), "needs --goals llm"),
        (dict(llm_budget=0, cache_dir="", num_envs=16), "raise --llm-budget"),
    ],
)
def test_the_example_refuses_bad_input_and_leaves_nothing(make_example_args, changes, cause):
    assert cause in get_exit_message(args := make_example_args(**changes)) and not Path(args.run_dir).exists()


def write_copy(source, path, replacements):
    text = source.read_text("utf-8")
    for pattern, block in replacements:
        text, count = re.subn(pattern, lambda _, block=block: block, text, flags=re.DOTALL)
        assert count == 1, pattern
    assert sum(len(re.findall(r"\S.*", block)) for _, block in replacements) <= 30
    path.write_text(text, "utf-8")
    return import_script(path)


def test_the_wrapper_on_taxi(make_example_args, tmp_path, cache_dir, monkeypatch):
    replacements = [(r"# The environment.*(?=# Training and evaluation)", WRAPPER_SECTION)]
    script = write_copy(Path(example.__file__), tmp_path / "my_taxi_ppo.py", replacements)
    summary = script.main(make_example_args(script, capture_video=True))
    assert summary["goals"]["A passenger is waiting."] and 0 <= summary["success_rate"] <= 1

    (tmp_path / "cache").symlink_to(cache_dir)
    monkeypatch.chdir(tmp_path)
    exec(WRAPPING, names := vars(script) | dict(llm_name=SMALL_MODEL, encoder_name=script.Args.encoder))
    assert names["env"].reset(seed=0)[1]["goals"] == summary["goals"]["A passenger is waiting."]


def test_a_copy_of_the_dqn_script_on_taxi(make_args, tmp_path):
    patterns = r"from ellm_envs.crafter_names import [^\n]*\n", r"def make_envs.*?\n(?=\n\n)", r"VERB_PROMPT = .*?\}\n"
    replacements = list(zip(patterns, DQN_BLOCKS, strict=True))
    script = write_copy(ROOT / "ellm_dqn_crafter.py", tmp_path / "my_taxi.py", replacements)
    summary = assert_resume_changes_nothing(make_args, 600, 1200, script, goals_file=None, min_score=0.01)
    assert summary["goals"]["take passenger"]["rewarded"] > 0 and 0 <= summary["success_rate"] <= 1


def adapt(env_id, names="ab", phrases="b", facts=None):
    return GymnasiumAdapter(2, lambda: gym.make(env_id), names, phrases, {}, lambda _: facts or {}, lambda *_: True)


def test_signed_observations_are_kept_whole():
    envs = adapt("CartPole-v1")
    obs = envs.reset(seed=0)[0]
    assert obs.min() == 0 and np.array_equal(obs[:, :4] - obs[:, 4:], envs.last_obs)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Pendulum-v1"], "needs a Discrete action space"),
        (["CartPole-v1", "abc"], "has 2 actions, and ACTION_NAMES has 3"),
        (["CartPole-v1", "ab", "c"], "PHRASES must be"),
        (["MiniGrid-Empty-5x5-v0", "abcdefg"], "cannot flatten"),
        (["CartPole-v1", "ab", "b", {"carried": ["pole"]}], "gave 'pole'"),
    ],
)
def test_an_environment_that_dqn_cannot_take_is_refused(arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        adapt(*arguments).reset(seed=0)
