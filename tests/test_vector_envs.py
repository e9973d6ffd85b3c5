"""What both simulators share: autoreset, threads, saved state, copies, and unchanged play."""

import copy
import hashlib
import json
import multiprocessing
import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

from ellm_envs.adapter import GymnasiumAdapter
from ellm_envs.crafter.state import HEALTH, MATERIALS, PLAYER, set_material
from ellm_envs.housekeep.physics import DOWN, FORWARD, GRAB, LEFT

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


@pytest.mark.parametrize(
    ("mask", "error"),
    [(np.array([0, 0, 1]), TypeError), ([False, False, True], TypeError), (np.array([True]), ValueError)],
)
def test_a_mask_must_be_a_boolean_array_with_one_entry_per_environment(mask, error):
    envs = gym.make_vec("EllmHousekeep-v0", 3)
    envs.reset(seed=0)
    envs.step([0, 0, 0])
    with pytest.raises(error, match="reset_mask"):
        envs.reset(options={"reset_mask": mask})
    with pytest.raises(error, match="truncate"):
        envs.step([0, 0, 0], truncate=mask)
    assert envs.reset(options={"reset_mask": np.array([False, False, True])})[1]["step"].tolist() == [1, 1, 0]


@pytest.mark.parametrize("env_id", ENV_IDS)
@pytest.mark.parametrize("seed", [7, np.int64(7), [7, 3]])
def test_reset_seeds_np_random(env_id, seed):
    envs = gym.make_vec(env_id, 2)
    envs.reset(seed=seed)
    assert envs.np_random_seed == 7
    assert envs.np_random.random() == np.random.default_rng(7).random()


def play_threaded():
    envs = gym.make_vec("EllmHousekeep-v0", 4, threads=2)
    envs.reset(seed=0)
    return play(envs, draw_actions(envs, 5))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform has no fork")
def test_threads_work_in_a_forked_process():
    expected = play_threaded()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(play_threaded).get(timeout=60) == expected


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_gymnasiums_observation_wrappers_work_in_sync_mode(env_id):
    wrappers = gym.wrappers.vector
    envs = gym.make_vec(env_id, 2, vectorization_mode="sync", obs="pixels", max_episode_steps=3)
    envs = wrappers.GrayscaleObservation(envs)
    envs = wrappers.ReshapeObservation(envs, (32, 128))
    envs = wrappers.FlattenObservation(envs)
    envs = wrappers.DtypeObservation(envs, np.float32)
    envs = wrappers.TransformObservation(envs, lambda obs: obs / 2)
    envs = wrappers.NormalizeObservation(envs)
    envs.reset(seed=0)
    steps = [envs.step(actions) for actions in draw_actions(envs, 7)]
    assert [step[3].all() for step in steps] == [False, False, True, False, False, False, True]
    assert steps[-1][0].shape == (2, 64 * 64) and steps[-1][0].min() < 0 < steps[-1][0].max()


def assert_state_is_refused(source, target, message):
    target.reset(seed=1)
    expected = target.state_dict()
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(source.state_dict())
    np.testing.assert_equal(target.state_dict(), expected)


@pytest.mark.parametrize(
    ("env_id", "options", "message"), [("EllmCrafter-v0", {"rules": "stock"}, "rules"), (ENV_IDS[1], {}, "robots")]
)
def test_the_state_of_other_rules_or_another_simulator_is_refused(env_id, options, message):
    source = gym.make_vec("EllmCrafter-v0", 2)
    source.reset(seed=0)
    assert_state_is_refused(source, gym.make_vec(env_id, 2, **options), message)


# The robot starts with the mug straight ahead, and the shelf behind it.
HOME = """
start = [2, 2]
floors = [{ x = [0, 4], z = [0, 4] }]
furniture = [
    { name = "kitchen table", x = [1, 3], y = [0, 1.3], z = [3.5, 4] },
    { name = "kitchen shelf", x = [0, 4], y = [0, 2], z = [0, 0.3] },
    { name = "kitchen stool", x = [0, 0.4], y = [0, 0.5], z = [2, 2.4] },
]
objects = [{ name = "mug", on = "kitchen table", belongs = ["kitchen shelf"] }]
"""


@pytest.mark.parametrize(
    ("old", "new", "actions"),
    [
        ("start = [2, 2]", "start = [2, 1]", []),
        ('on = "kitchen table"', 'on = "kitchen stool"', [DOWN, FORWARD]),
        ("y = [0, 2]", "y = [0, 1.9]", [GRAB]),
        ('belongs = ["kitchen shelf"]', 'belongs = ["kitchen stool"]', [GRAB, *[LEFT] * 9, GRAB]),
    ],
)
def test_the_state_of_another_episode_is_refused(tmp_path, old, new, actions):
    def make_envs(name, text):
        (tmp_path / name).write_text(text)
        return gym.make_vec("EllmHousekeep-v0", 1, scene=str(tmp_path / name), end_on_success=False)

    source, same = make_envs("source.toml", HOME), make_envs("same.toml", HOME)
    source.reset(seed=0)
    play(source, np.reshape(actions, (-1, 1)))
    assert_state_is_refused(source, make_envs("other.toml", HOME.replace(old, new)), "another scene or episode")
    same.load_state_dict(source.state_dict())
    np.testing.assert_equal(same.get_observation(), source.get_observation())


def test_health_change_is_that_of_the_last_step():
    envs = gym.make_vec("EllmCrafter-v0", 3)
    assert envs.reset(seed=0)[1]["health_change"].tolist() == [0, 0, 0]
    state = envs.state_dict()
    envs.games["inventory"][:, HEALTH] = 5
    envs.games["recovery"] = [25, -16, 0]  # health rises above 25, and falls below -15
    envs.games["inventory"][1, HEALTH + 1 :] = 0  # starving
    player = envs.games[2]["objects"][PLAYER]
    set_material(envs.games[2], int(player["x"]), int(player["y"]) + 1, MATERIALS.index("lava"))

    info = envs.step([0, 0, envs.action_names.index("move_down")])[4]
    assert info["final_info"]["health_change"].tolist() == [1, -1, -5]
    assert info["health_change"].tolist() == [1, -1, 0]
    assert envs.step([0, 0, 0])[4]["health_change"].tolist() == [0, 0, 0]
    assert info["health_change"].tolist() == [1, -1, 0]
    assert list(state) == ["seed_bytes", "episode_counts", "games"]


class CounterEnv(gym.Env):
    """Action 1 increments a counter, which is observed through one array that changes in place."""

    observation_space = gym.spaces.Dict(count=gym.spaces.Box(0, 9, (1,), np.uint8))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.obs = {"count": np.zeros(1, np.uint8)}

    def reset(self, *, seed=None, options=None):
        self.obs["count"][0] = 0
        return self.obs, {}

    def step(self, action):
        self.obs["count"] += action
        return self.obs, 0.0, self.obs["count"][0] == 3, False, {}


def make_counter_adapter(make_env):
    return GymnasiumAdapter(
        num_envs=1,
        make_env=make_env,
        action_names=["wait", "increment"],
        phrases=["increment"],
        subjects={"visible": ["0", "1", "2", "3"]},
        describe_state=lambda obs: {"visible": [str(obs["count"][0])]},
        took_effect=lambda obs, action, next_obs: next_obs["count"][0] > obs["count"][0],
    )


def test_the_adapter_reports_the_same_facts_for_observations_that_change_in_place():
    in_place = make_counter_adapter(CounterEnv)
    copying = make_counter_adapter(lambda: gym.wrappers.TransformObservation(CounterEnv(), copy.deepcopy, None))
    np.testing.assert_equal(in_place.reset(seed=0), copying.reset(seed=0))
    for action in (1, 0, 1, 1, 1):
        result = in_place.step([action])
        np.testing.assert_equal(result, copying.step([action]))
        assert result[4]["final_info"]["action"]["took_effect"][0] == action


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
