"""`EllmCrafter-v0` as a single environment: the paper's rule changes, and the facts in `info`."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from conftest import set_up_state, step_by_name
from gymnasium.utils.env_checker import check_env

from ellm_envs.crafter import state as crafter_state
from ellm_envs.crafter.env import CrafterEnv
from ellm_envs.crafter.state import COW, HEALTH
from ellm_envs.crafter_names import RULES


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"rules": "stock", "actions": "stock", "obs": "pixels"}])
def test_check_env(options):
    env = gym.make("EllmCrafter-v0", **options).unwrapped
    check_env(env)
    assert env.action_space.n == (17 if options else 139)


@pytest.mark.parametrize(("rules", "is_paper"), [("paper", True), ("stock", False)])
def test_rule_changes(rules, is_paper):
    env = CrafterEnv(rules)
    set_up_state(env, creature=COW)
    assert step_by_name(env, "attack cow")[4]["truth"]["achievements"]["eat_cow"] == is_paper
    set_up_state(env, wood=1)
    info = step_by_name(env, "place crafting table")[4]
    assert info["truth"]["achievements"]["place_table"] == is_paper
    assert info["carried"] == (() if is_paper else ("wood",))
    set_up_state(env, "tree", wood=9)
    assert step_by_name(env, "chop tree")[4]["truth"]["achievements"]["collect_wood"] == (not is_paper)
    set_up_state(env, health=5)
    assert step_by_name(env, "noop")[1] == (0 if is_paper else -0.4)


def test_a_table_needs_one_log_and_a_failed_one_costs_none():
    env = CrafterEnv()
    set_up_state(env)
    assert not step_by_name(env, "place crafting table")[4]["action"]["took_effect"]
    set_up_state(env, "water", wood=1)
    info = step_by_name(env, "place crafting table")[4]
    assert not info["action"]["took_effect"] and info["carried"] == ("wood",)


@pytest.mark.parametrize(
    ("options", "limit"),
    [({}, 400), (dict(max_episode_steps=1500), 1500), (dict(max_episode_steps=50), 50), (dict(rules="stock"), 10_000)],
)
def test_the_time_limit_truncates(options, limit):
    env = gym.make("EllmCrafter-v0", **options)
    env.reset(seed=0)
    for step in range(1, limit + 1):
        env.unwrapped.batch.games["inventory"][0, HEALTH] = 99  # beyond any one step's damage; the step clamps it
        env.unwrapped.batch.games["recovery"] = 0
        _, _, terminated, truncated, _ = env.step(0)
        assert (terminated or truncated) if step == limit else not truncated


def test_death_terminates():
    env = CrafterEnv()
    set_up_state(env, "lava")
    assert step_by_name(env, "move_down")[2:4] == (True, False)


def test_a_noun_must_match_what_is_faced():
    env = CrafterEnv()
    assert len(RULES) == 23
    assert set_up_state(env, "tree")["target"] == "tree"
    for wrong in ("mine stone", "chop grass", "mine tree"):
        assert step_by_name(env, wrong)[4]["carried"] == ()
    assert step_by_name(env, "chop tree")[4]["carried"] == ("wood",)


def test_feasible_pairs_follow_tools_and_surroundings():
    env = CrafterEnv()
    assert "mine stone" not in set_up_state(env, "stone")["truth"]["feasible"]
    assert "mine stone" in set_up_state(env, "stone", wood_pickaxe=1)["truth"]["feasible"]
    assert "make wood sword" not in set_up_state(env, wood=1)["truth"]["feasible"]
    assert {"make wood sword", "sleep"} <= set(set_up_state(env, "table", wood=1, energy=3)["truth"]["feasible"])


def test_a_full_object_table_raises():
    env = CrafterEnv()
    env.reset(seed=0)
    game = env.batch.games[0]
    with pytest.raises(OverflowError, match="MAX_OBJECTS"):
        for x, y in np.argwhere(game["object_indices"] < 0).tolist():
            crafter_state.add_object(game, crafter_state.PLANT, x, y)


PLAY = """
import hashlib, numpy as np
from ellm_envs.crafter.env import CrafterEnv
env, digest = CrafterEnv(obs="pixels", render_mode="rgb_array"), hashlib.sha256()
env.reset(seed=3)
for action in np.random.default_rng(0).integers(6, size=350):
    env.batch.games["inventory"][0, 0] = 9
    digest.update(env.step(action)[0].tobytes())
    {}
print(digest.hexdigest())
"""


def test_one_seed_is_one_game_in_any_process_with_or_without_rendering():
    first, second = (
        subprocess.check_output([sys.executable, "-c", PLAY.format(line)]) for line in ("", "env.render()")
    )
    assert first == second
