import inspect
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ellm_dqn_crafter as ellm
from ellm_envs.crafter import env as crafter_env
from ellm_envs.crafter import state as crafter_state
from ellm_envs.housekeep import env as housekeep_env
from ellm_utils import language_model
from ellm_utils.agent import import_script
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.cli import format_flag
from ellm_utils.goals_file import read_scores
from ellm_utils.run import parse_args

ROOT = Path(__file__).parents[1]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOALS = {
    "You see tree.": {"chop tree": 1.0},
    "You see grass.": {"chop grass": 0.5, "eat grass": 0.1},
    "You have plant.": {"place plant": 1.0},
    "You have wood.": {"make crafting table": 1.0},
    "You feel sleepy.": {"sleep": 1.0},
}
# The robot starts with the mug straight ahead, and the shelf behind it.
ROOM = """
start = [2, 2]
floors = [{ x = [0, 4], z = [0, 4] }]
furniture = [
    { name = "kitchen table", x = [1, 3], y = [0, 1.3], z = [3.5, 4] },
    { name = "kitchen shelf", x = [0, 4], y = [0, 2], z = [0, 0.3] },
]
objects = [{ name = "mug", on = "kitchen table", belongs = ["kitchen shelf"] }]
"""


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def reset_torch_settings(monkeypatch):
    """Training sets these for the whole process. Each test process has one core, also for a language model."""
    monkeypatch.setattr(language_model, "ALL_THREADS", 1)
    torch.set_float32_matmul_precision("highest")
    torch.set_num_threads(1)


@pytest.fixture
def goals_file(tmp_path):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(GOALS, indent=2))
    return path


@pytest.fixture
def home_file(tmp_path):
    path = tmp_path / "home.toml"
    path.write_text(ROOM)
    return path


def limit_episodes(monkeypatch, step_count):
    """Most of a short run's time would go to evaluation."""
    monkeypatch.setattr(housekeep_env, "MAX_EPISODE_STEPS", step_count)
    monkeypatch.setattr(crafter_env, "MAX_EPISODE_STEPS", {"paper": step_count, "stock": step_count})


@pytest.fixture
def make_args(tmp_path, cache_dir, goals_file, monkeypatch, request):
    """Settings for a run of about a second. A setting that the script lacks is a TypeError."""
    if not request.node.get_closest_marker("full_episodes"):
        limit_episodes(monkeypatch, 40)

    def make(name="run", script=ellm, **changes):
        settings = dict(total_timesteps=400, num_envs=4, learning_starts=100, batch_size=16, hidden_size=32)
        settings |= dict(buffer_size=800, eval_episodes=2, target_network_frequency=250, train_frequency=20)
        settings |= dict(run_dir=str(tmp_path / name), cache_dir=str(cache_dir))
        if hasattr(script.Args, "goals_file"):
            asks_model = changes.get("goals_file", "") is None and changes.get("goals", "llm") == "llm"
            settings |= dict(llm=SMALL_MODEL) if asks_model else dict(goals_file=str(goals_file))
        return script.Args(**settings | changes)

    return make


@pytest.fixture
def edit_script(tmp_path, monkeypatch):
    """Write a copy of the Crafter script to the working directory, with (old, new) replacements and further code."""
    monkeypatch.chdir(tmp_path)

    def edit(*replacements, name="my_ellm", definitions=""):
        text = Path(ellm.__file__).read_text("utf-8")
        for old, new in replacements:
            assert old in text, old
            text = text.replace(old, new)
        text = text.replace('if __name__ == "__main__":', f'{definitions}\nif __name__ == "__main__":')
        (tmp_path / f"{name}.py").write_text(text, "utf-8")
        return import_script(tmp_path / f"{name}.py")

    return edit


def build_agent(args, num_envs=1):
    """An untrained agent of the script of `args`, with the scores of its goals file."""
    script = sys.modules[type(args).__module__]
    envs = script.make_envs(args, num_envs)
    envs.reset(seed=0)
    agent = script.Agent(args, envs)
    if getattr(args, "goals_file", None):
        agent.scores |= read_scores(args.goals_file, getattr(agent, "facts", None))
    return agent


def format_command_line(args):
    words = []
    for name, value in vars(args).items():
        if value != getattr(type(args), name):
            is_switch = isinstance(value, bool)
            words += [format_flag(name if value else f"no_{name}")] if is_switch else [format_flag(name), str(value)]
    return words


def start_process(args):
    command = [sys.executable, inspect.getfile(type(args)), *format_command_line(args)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def run_script(script, *words):
    """Parse `words` as the command line does, and call `main`."""
    return script.main(parse_args(script.Args, getattr(script, "get_defaults", None), list(map(str, words))))


def resume_run(script, run_dir, *words):
    return run_script(script, "--resume", "--run-dir", run_dir, *words)


def get_exit_message(args):
    """The one line that a run exits with. It must leave the signal handlers as it found them."""
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as exit_info:
        sys.modules[type(args).__module__].main(args)
    assert exit_info.value.code.startswith("error: ") and "\n" not in exit_info.value.code
    assert signal.getsignal(signal.SIGTERM) == handler
    return exit_info.value.code


def set_up_state(envs, faced="grass", creature=None, **inventory):
    """Reset one Crafter game, and set the faced cell and the inventory. Return `info`."""
    envs.reset(seed=0)
    game = getattr(envs, "batch", envs).games[0]
    set_faced_cell(game, faced, creature)
    for item, count in inventory.items():
        game["inventory"][crafter_state.INVENTORY.index(item)] = count
    return envs.get_observation()[1]


def set_faced_cell(game, material, creature=None):
    player = game["objects"][crafter_state.PLAYER]
    x, y = int(player["x"] + player["facing_x"]), int(player["y"] + player["facing_y"])
    crafter_state.set_material(game, x, y, crafter_state.MATERIALS.index(material))
    if creature:
        crafter_state.add_object(game, creature, x, y)


def step_by_name(envs, name):
    """Step a single environment, or a vector of one."""
    action = envs.action_names.index(name)
    return envs.step([action] if hasattr(envs, "num_envs") else action)


def read_replay(run_dir):
    """Observations, text features, actions, rewards, terminations and truncations."""
    return read_checkpoint(run_dir)["replay_buffer"]["filled_columns"]


def read_outcome(run_dir):
    """The online network's weights and the episode log."""
    weights = read_checkpoint(run_dir)["q_network"]
    return {name: tensor.tolist() for name, tensor in weights.items()}, Path(run_dir, "episodes.jsonl").read_text()


def assert_resume_changes_nothing(make_args, first_steps, steps, script=ellm, **settings):
    """An extended run equals an uninterrupted one, and both log episodes. Return the latter's summary."""
    whole = make_args("whole", script=script, total_timesteps=steps, **settings)
    pieces = make_args("pieces", script=script, total_timesteps=first_steps, **settings)
    summary = script.main(whole)
    script.main(pieces)
    first_weights = read_outcome(pieces.run_dir)[0]
    resume_run(script, pieces.run_dir, "--total-timesteps", steps)
    weights, log = read_outcome(whole.run_dir)
    assert read_outcome(pieces.run_dir) == (weights, log)
    assert log and weights != first_weights
    return summary
