"""Why a step was rewarded: in `load_agent`, in the player and in the notebook."""

import ast
import json
import os
import subprocess
import sys

import ellm_paper_dqn
import matplotlib
import numpy as np
import play
import pygame
import pytest
from conftest import ROOT, limit_episodes, set_faced_cell

import ellm_dqn_housekeep
from ellm_envs import text_panel
from ellm_utils.agent import load_agent

NOTEBOOK = json.loads((ROOT / "examples/ellm_tour.ipynb").read_text("utf-8"))


def get_last_step(agent):
    return agent.transition_caption, agent.matched_goal, round(agent.similarity, 2), round(agent.reward, 2)


def face_tree(agent):
    """A goal counts only if it was active before the step, so the agent first sees the tree."""
    set_faced_cell(agent.envs.games[0], "tree")
    agent.step("noop")


def test_an_edited_copy_explains_its_own_captions_and_reward(make_args, edit_script, goals_file):
    script = edit_script(("reward = similarity * weight *", "reward = 3 * similarity * weight *"))
    goals_file.write_text('{"You see tree.": {"cut down the tree": 1}}')
    script.main(args := make_args(script=script, total_timesteps=4, eval_episodes=1))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    assert get_last_step(agent) == (None, None, 0, 0)

    face_tree(agent)
    agent.step("eat tree")
    assert get_last_step(agent) == ("eat tree", None, pytest.approx(0.6, abs=0.15), 0)
    assert agent.describe()["Matched goal"] == "none; the nearest is cut down the tree"
    agent.step("chop tree")
    assert get_last_step(agent) == ("chop tree", "cut down the tree", 0.82, pytest.approx(3 * 0.82, rel=0.02))
    assert agent.achieved_goals == ["cut down the tree"]
    agent.step("noop")
    assert get_last_step(agent) == (None, None, 0, 0) and agent.describe()["Transition"] == "chop tree (2 steps ago)"
    agent.reset()
    assert agent.achieved_goals == []


def test_the_papers_agent_explains_that_a_goal_is_already_achieved(make_args):
    ellm_paper_dqn.main(args := make_args(script=ellm_paper_dqn, total_timesteps=4, eval_episodes=1))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    for expected_reward in 1, 0:
        face_tree(agent)
        agent.step("chop tree")
        assert agent.reward == expected_reward and "chop tree" not in agent.goals
    assert agent.describe()["Matched goal"] == "none; chop tree is already achieved"


def test_the_step_that_ends_a_housekeep_episode_is_explained(make_args, home_file):
    settings = dict(goals="oracle", goals_file=None, scene=str(home_file), total_timesteps=4, eval_episodes=1)
    ellm_dqn_housekeep.main(args := make_args(script=ellm_dqn_housekeep, **settings))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    agent.step("grab or release")
    assert get_last_step(agent) == ("pick up mug", "pick up mug", 1, 1)
    for action in ["turn left"] * 9 + ["grab or release"]:
        agent.step(action)
    assert agent.done and get_last_step(agent) == ("place mug on kitchen shelf", "place mug on kitchen shelf", 1, 1)


def test_the_longest_texts_leave_the_reward_in_the_panel():
    sections = dict.fromkeys(["Caption", "Remaining goals", "Achieved goals"], "make stone pickaxe, " * 134)
    sections |= dict.fromkeys(["Transition", "Matched goal", "Cosine"], "-")
    first, second = (text_panel.draw_text_panel(sections | {"Reward": text}, 288) for text in ("1.00", "0.10"))
    assert not np.array_equal(first, second)


@pytest.fixture
def play_keys(monkeypatch):
    """Run the player on SDL's dummy driver. Each item is a key, or a function of the game. Return each frame's text."""
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(play, "AGENT_STEPS_PER_SECOND", 1000)

    def play_keys(*items, **flags):
        remaining, panels, draw_game = [*items, "escape"], [], play.draw_game

        def draw_and_press(game):
            if pygame.display.get_surface():
                panels.append(game.describe())
                item = remaining.pop(0)
                if callable(item):
                    item(game)
                else:
                    character = {"space": " "}.get(item, item if len(item) == 1 else "")
                    pygame.event.post(pygame.Event(pygame.KEYDOWN, key=pygame.key.key_code(item), unicode=character))
            return draw_game(game)

        with monkeypatch.context() as patch:
            patch.setattr(play, "draw_game", draw_and_press)
            try:
                play.main(play.Args(**flags))
            finally:
                pygame.display.quit()
        return panels

    return play_keys


def test_a_chop_shows_its_goal_cosine_and_reward_and_a_second_chop_shows_the_repeat(play_keys):
    def plant_tree(game):
        face_tree(game.episode)

    _, before, first, _, second, _, nonsense = play_keys(plant_tree, "space", plant_tree, "c", plant_tree, "e")
    assert "chop tree" in before["Remaining goals"] and before["Achieved goals"] == "none"
    assert (first["Transition"], first["Matched goal"], first["Cosine"]) == ("chop tree", "chop tree", "1.00")
    assert float(first["Reward"]) == pytest.approx(1, abs=0.05) and first["Achieved goals"] == "chop tree"
    assert (second["Matched goal"], second["Reward"]) == ("chop tree (a repeat)", "0.10")
    assert (nonsense["Transition"], nonsense["Reward"]) == ("eat tree", "0.00")


def test_one_key_hands_over_to_the_agent_and_back(play_keys):
    steps = []
    panels = play_keys("h", *[lambda game: steps.append(game.episode.envs.games["step"][0])] * 3, "h", "z", "n")
    assert [panel["Player"] for panel in panels] == ["you", *["the agent"] * 4, *["you"] * 3]
    assert steps == [0, 1, 2] and panels[-1] == panels[-1] | {"Transition": "none yet"}


def test_a_typed_goal_lists_the_captions_that_it_would_match(play_keys, goals_file):
    goals_file.write_text('{"You see grass.": {"sing": 1}}')
    panels = play_keys("g", *"kill", "space", *"cows", "backspace", "return", goals_file=str(goals_file))
    assert panels[0]["Remaining goals"] == "sing" and panels[-1]["Caption"] == panels[0]["Caption"]
    assert (panels[-1]["Your goal"], panels[-1]["Would match"]) == ("kill cow", "attack cow 0.72")


def test_housekeep_is_played_on_the_shipped_goals_or_a_file(play_keys, home_file, goals_file):
    assert "There is none" in play_keys("a", "h", env="housekeep")[-1]["Agent"]
    goals_file.write_text('{"mug": {"kitchen shelf": 1}}')
    flags = dict(env="housekeep", scene=str(home_file), goals_file=str(goals_file))
    last = play_keys("space", *"a" * 9, "space", "w", **flags)[-1]
    assert (last["Matched goal"], last["Reward"]) == ("place mug on kitchen shelf", "1.00") and "over" in last["Player"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (dict(goals_file="nowhere.json"), "cannot read --goals-file"),
        (dict(env="housekeep", checkpoint=ROOT / "results/agent.pt"), "plays crafter"),
        (dict(env="housekeep", scene="Rs_int"), "needs a --goals-file"),
        (dict(scene="Rs_int"), "has no flag --scene"),
        (dict(seed=-1), "--seed"),
    ],
)
def test_the_player_refuses_bad_input(play_keys, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        play_keys(**flags)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_the_player_says_so_in_one_line():
    names = {"DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "SDL_VIDEODRIVER"}
    environment = {name: value for name, value in os.environ.items() if name not in names}
    result = subprocess.run([sys.executable, play.__file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and not result.stdout
    assert result.stderr.splitlines() == ["error: there is no display; tools/enjoy.py records a video"]


def test_the_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in NOTEBOOK["cells"])


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_notebook_runs_at_a_small_size(tmp_path, monkeypatch, cache_dir):
    matplotlib.use("agg")
    limit_episodes(monkeypatch, 10)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(cache_dir))  # for the default --cache-dir
    names, values = {}, []
    for cell in (cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"):
        tree = ast.parse("".join(cell["source"]))
        last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None  # a notebook displays its value
        exec(compile(tree, "cell", "exec"), names)
        values += [eval(ast.unparse(last), names)] if last else []
        names |= dict(TRAINING_STEPS=6000, EVAL_EPISODES=2, VIDEO_STEPS=2)
    (animation,) = filter(None, values)
    assert animation._repr_html_().count("data:image/png") == 3
    summaries = [json.loads((directory / "summary.json").read_text()) for directory in names["runs"].values()]
    assert [summary["is_trained"] and "chop tree" in summary["goals"] for summary in summaries] == [True, False]
