"""What both simulators share: autoreset, threads, saved state, copies, and unchanged play."""

import copy
import hashlib
import json
import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

import ellm_envs  # noqa: F401

ENV_IDS = ["EllmCrafter-v0", "EllmHousekeep-v0"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draw_actions(envs, step_count):
    return np.random.default_rng(0).integers(envs.single_action_space.n, size=(step_count, envs.num_envs))


def play(envs, actions):
    """Every array that the steps return, as bytes."""
    return [np.asarray(leaf).tobytes() for row in actions for leaf in tree_leaves(envs.step(row))]


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("obs", ["symbolic", "pixels"])
def test_a_batch_plays_the_single_games_with_same_step_autoreset(env_id, obs):
    envs = gym.make_vec(env_id, 3, obs=obs, max_episode_steps=40)
    env = gym.make(env_id, obs=obs, max_episode_steps=40)
    assert envs.metadata["autoreset_mode"] == gym.vector.AutoresetMode.SAME_STEP
    assert envs.reset(seed=5)[0] in envs.observation_space
    env.reset(seed=6)
    reset_count = 0
    for actions in draw_actions(envs, 130):
        batch_obs, rewards, terminations, truncations, info = envs.step(actions)
        expected_obs, *expected, expected_info = env.step(actions[1])
        assert [rewards[1], terminations[1], truncations[1]] == expected
        assert info["_final_obs"][1] == any(expected[1:])
        np.testing.assert_array_equal(info["final_obs"][1], expected_obs)
        visible = np.array(envs.subjects["visible"])[info["final_info"]["visible"][1]]
        assert tuple(visible) == expected_info["visible"]
        if any(expected[1:]):
            expected_obs, reset_count = env.reset()[0], reset_count + 1
        np.testing.assert_array_equal(batch_obs[1], expected_obs)
    assert reset_count == 3


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_gymnasiums_own_vector_environments_work(mode):
    envs, env = gym.make_vec("EllmCrafter-v0", 2, vectorization_mode=mode), gym.make("EllmCrafter-v0")
    envs.reset(seed=5)
    env.reset(seed=6)
    np.testing.assert_array_equal(envs.step(np.array([0, 1]))[0][1], env.step(1)[0])
    envs.close()


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_gymnasiums_episode_statistics_work(env_id):
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(env_id, 2, max_episode_steps=7))
    envs.reset(seed=0)
    for actions in draw_actions(envs, 14):
        envs.step(actions)
    assert list(envs.length_queue) == [7] * 4


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_results_do_not_depend_on_the_thread_count(env_id):
    outcomes = []
    for threads in (1, 3):
        envs = gym.make_vec(env_id, 7, obs="pixels", max_episode_steps=30, threads=threads)
        envs.reset(seed=1)
        outcomes.append(play(envs, draw_actions(envs, 70)))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_a_restored_state_plays_on_identically(env_id):
    envs, other = (gym.make_vec(env_id, 4, max_episode_steps=90) for _ in range(2))
    actions = draw_actions(envs, 300)
    envs.reset(seed=2**70)
    play(envs, actions[:130])
    state = envs.state_dict()
    expected = play(envs, actions[130:])
    other.load_state_dict(state)
    assert play(other, actions[130:]) == expected
    with pytest.raises(ValueError, match="shape"):
        gym.make_vec(env_id, 3).load_state_dict(state)


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_identically(env_id, clone):
    env = gym.make(env_id, **{"actions": "stock"} if "Crafter" in env_id else {})
    env.reset(seed=1)
    actions = np.random.default_rng(0).integers(6, size=120)
    other = clone(env)
    assert [env.step(action)[0].tolist() for action in actions] == [
        other.step(action)[0].tolist() for action in actions
    ]


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_bad_options_and_actions_are_named(env_id):
    with pytest.raises(ValueError, match="obs must be one of symbolic, pixels"):
        gym.make(env_id, obs="text")
    with pytest.raises(ValueError, match="threads must be a positive integer"):
        gym.make_vec(env_id, 2, threads=0)
    envs, env = gym.make_vec(env_id, 2), gym.make(env_id).unwrapped
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    envs.reset()
    env.reset()
    for action in (0.5, -1, 139, "noop"):
        with pytest.raises(ValueError, match="an action must be an integer from 0 to"):
            env.step(action)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        envs.step([0])


def digest_play(env_id, **options):
    """A digest of 6,000 steps that often take effect, with everything that they return."""
    env, rng, digest = gym.make(env_id, **options).unwrapped, np.random.default_rng(1), hashlib.sha256()
    info = env.reset(seed=(5 << 33) + 3)[1]
    for step in range(6000):
        if "Crafter" in env_id and step % 100 == 50:
            info = env.scatter()[1]
        useful = [index for index, name in enumerate(env.action_names) if name in info["truth"].get("feasible", "")]
        useful += [5] * bool(info["target"]) * (len(env.action_names) < 139)
        choices = [range(5), useful or [0], range(len(env.action_names))][rng.choice(3, p=[0.4, 0.4, 0.2])]
        obs, reward, terminated, truncated, info = env.step(int(rng.choice(choices)))
        digest.update(obs.tobytes() + json.dumps([float(reward), terminated, truncated, info], default=sorted).encode())
        if terminated or truncated:
            info = env.reset()[1]
    return digest.hexdigest()[:16]


@pytest.mark.parametrize(
    ("env_id", "options", "expected"),
    [
        ("EllmCrafter-v0", {}, "891f4692766ee489"),
        ("EllmCrafter-v0", {"rules": "stock", "actions": "stock"}, "a1f7f85143bc0ff3"),
        ("EllmHousekeep-v0", {}, "01f31cbf6a2d7c32"),
    ],
)
def test_play_equals_that_of_the_first_release(env_id, options, expected):
    """Checkpoints of format 1 hold only seeds and actions, so they depend on this."""
    assert digest_play(env_id, **options) == expected


def test_the_simulator_runs_without_a_writable_cache_directory():
    program = """
import os, numba.core.caching as caching
ensure_path = caching._CacheLocator.ensure_cache_path
def refuse_all_but_temporary(locator):
    if "ellm-numba-" not in locator.get_cache_path():
        raise PermissionError
    ensure_path(locator)
caching._CacheLocator.ensure_cache_path = refuse_all_but_temporary
from ellm_envs.crafter import env as crafter_env
from ellm_envs.crafter import state as crafter_state
print(crafter_state.get_chunk(13, 25))
"""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert result.stdout == "8\n" and result.stderr.count("Compiling the simulator") == 1
