"""`EllmReward` and `GoalSource`."""

import concurrent.futures
import copy
import functools
import subprocess
import sys

import ellm_ppo_minigrid as example
import ellm_ppo_room as room
import gymnasium as gym
import numpy as np
import pytest
from minigrid.core.actions import Actions
from minigrid.core.world_object import Door, Key
from minigrid.wrappers import FullyObsWrapper
from stable_baselines3.common.vec_env import SubprocVecEnv

from ellm_utils.cache import SentenceEncoder
from ellm_utils.language_model import LanguageModel
from ellm_wrapper import EllmReward, GoalSource

ROUTE = [Actions.pickup, Actions.drop, Actions.pickup, Actions.right, Actions.toggle, Actions.toggle]
# Model-labelled pairs of a goal and a caption.
MATCHING_PAIRS = """eat the bread | eat the bread; eat the bread | You ate the bread.; chop tree | cut down the tree;
    chop tree | You chopped a tree.; pick up the key | You picked up a yellow key.; drink some water | drink the water;
    read the book | You read the old book.; light the candle | You lit the candle.; throw the ball | toss the ball;
    go through the door | walk through the door; mine stone | You mined some stone.;
    use the key to unlock the door | unlock the door"""
OTHER_PAIRS = """eat the bread | read the bread; light the candle | read the candle; drink the water | throw the water;
    read the book | eat the book; open the door | close the door; pick up the key | drop the key;
    pick up the key | pick up the ball; pick up the red ball | pick up the blue ball; chop tree | chop plant;
    make stone sword | make iron sword; make wood pickaxe | make wood sword; place furnace | eat furnace;
    mine gold | mine diamond; play the guitar | wear the guitar; attack zombie | drink zombie;
    turn on the lamp | turn off the lamp; open the door | The door does not open.; lock the door | unlock the door"""


class ScriptedModel:
    def __init__(self, replies):
        self.replies, self.questions = replies, []

    def chat(self, conversations, max_tokens):
        self.questions.append(conversations[0][-1]["content"])
        return [self.replies.get(self.questions[-1], "- wait")]


@pytest.fixture
def encoder(cache_dir):
    return SentenceEncoder(example.Args.encoder, cache_dir)


@pytest.fixture
def goal_source(encoder):
    replies = {"You see a key.": "Sure:\n1. **Pick up the key.**\n2. sing", "You see a locked door.": "unlock door"}
    return GoalSource(example.PROMPT, ScriptedModel(replies | {"You see the bread.": "- eat the bread"}), encoder)


def make_door_env(goal_source, view_size=7, **options):
    env = gym.make("MiniGrid-Empty-5x5-v0", agent_view_size=view_size)
    return EllmReward(env, example.caption_state, example.caption_transition, goal_source, **options)


def make_room(goal_source, env_type=room.Room, **options):
    return EllmReward(env_type(), room.caption_state, room.caption_transition, goal_source, **options)


def play_route(env):
    """The agent starts facing a key, with a locked door on its right. Return the rewards and each `info`."""
    env.reset(seed=0)
    env.unwrapped.grid.set(2, 1, Key("red"))
    env.unwrapped.grid.set(1, 2, Door("red", is_locked=True))
    _, rewards, _, _, infos = zip(*map(env.step, [Actions.done, *ROUTE]), strict=True)
    return rewards[1:], infos[1:]


@pytest.mark.parametrize("view_size", [5, 7, 9])
def test_a_goal_is_rewarded_once_per_episode(goal_source, view_size):
    env = make_door_env(goal_source, view_size, reward_scale=0.5)
    for _ in range(2):
        rewards, infos = play_route(env)
        assert [info["transition_caption"] for info in infos] == [
            *("pick up the key", "drop the key", "pick up the key", None, "unlock the door", "close the door")
        ]
        assert [info["matched_goal"] for info in infos] == ["pick up the key", None, None, None, "unlock door", None]
        assert rewards[0] == pytest.approx(0.5) and 0.4 < rewards[4] < 0.499 and np.count_nonzero(rewards) == 2
        assert "You carry a key." in infos[0]["caption"] and "You see a key." in infos[1]["caption"]
        assert "pick up the key" not in infos[1]["goals"] and "sing" in infos[1]["goals"]
    assert len(goal_source.llm.questions) == len(set(goal_source.llm.questions))


def test_the_whole_grid_is_refused_as_a_view():
    env = FullyObsWrapper(gym.make("MiniGrid-Empty-5x5-v0"))
    with pytest.raises(ValueError, match="FullyObsWrapper"):
        EllmReward(env, example.caption_state, example.caption_transition, None).reset()


def test_novelty_rewards_every_new_caption():
    assert play_route(make_door_env(None))[0] == (0.5, 0.5, 0, 0, 0.5, 0.5)


def test_the_bonus_shrinks_after_an_episode_that_is_shorter_than_the_horizon():
    env, bonuses = make_room(None, reward_scale=2, horizon=20), []
    solution = [0, room.MOVE_ON, 1, room.MOVE_ON, 2, room.MOVE_ON, 3]
    for actions in solution, [0] * 30 + solution, solution:
        env.reset()
        infos = [env.step(action)[4] for action in actions]
        bonuses.append((infos[0]["intrinsic_reward"], infos[0]["bonus"]))
    assert bonuses == [(1, 2), (1, 2 * 7 / 20), (1, 2)]


@pytest.mark.parametrize(("pairs", "expected"), [(MATCHING_PAIRS, True), (OTHER_PAIRS, False)], ids=["same", "other"])
def test_by_default_a_paraphrase_matches_and_another_action_does_not(goal_source, pairs, expected):
    env = make_room(goal_source)
    assert [pair for pair in pairs.split(";") if bool(env.match_goal(*pair.strip().split(" | "))) != expected] == []


def test_without_the_word_threshold_only_the_cosine_decides(goal_source):
    cosine = make_room(goal_source, word_threshold=0).match_goal("eat the bread", "read the bread")
    assert cosine == pytest.approx(0.83, abs=0.01)


def test_an_observation_that_changes_in_place_is_captioned_as_it_was(goal_source):
    class InPlaceRoom(room.Room):
        buffer = np.zeros(16, np.float32)

        def get_observation(self):
            self.buffer[:] = super().get_observation()
            return self.buffer

    def caption_change(obs, action, next_obs):
        return None if np.array_equal(obs, next_obs) else room.caption_transition(obs, action, next_obs)

    env = EllmReward(InPlaceRoom(), room.caption_state, caption_change, goal_source)
    env.reset()
    assert env.step(0)[4]["matched_goal"] == "eat the bread"


def test_the_observation_can_hold_the_embedding_of_the_remaining_goals(goal_source, encoder):
    env = make_room(goal_source, goal_input=True)
    observations = env.reset()[0], env.step(0)[0]
    assert all(obs in env.observation_space for obs in observations) and observations[1]["observation"][8] == 1
    assert np.allclose([obs["goals"] for obs in observations], encoder.embed(["eat the bread", ""]), atol=1e-5)
    assert make_door_env(goal_source, goal_input=True).reset()[0].keys() == {"image", "direction", "mission", "goals"}


@pytest.mark.parametrize("options", [dict(threshold=2), dict(reward_scale=-1), dict(goal_input=True)])
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=[*options][0]):
        make_room(None, **options)


def test_the_spec_builds_the_same_environment(goal_source):
    env = make_door_env(goal_source, reward_scale=0.25)
    assert play_route(gym.make(gym.wrappers.RecordEpisodeStatistics(env).spec))[0] == play_route(env)[0]


@pytest.fixture
def cached_source(encoder, cache_dir, tmp_path):
    """A real `LanguageModel`, whose one answer is in the cache, so that a copy of it loads no model."""
    llm = LanguageModel(str(tmp_path), cache_dir=str(cache_dir))
    source = GoalSource(example.PROMPT, llm, encoder)
    question = [[*source.messages, {"role": "user", "content": "You see the bread."}], 32]
    llm.cache.put(llm.get_key(question), "- eat the bread")
    encoder.embed_text("eat the bread")
    return source


def test_a_copy_and_another_thread_get_the_same_goals(cached_source):
    env = make_room(cached_source)
    assert copy.deepcopy(env).reset()[1]["goals"] == ["eat the bread"]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(env.reset).result()[1]["goals"] == ["eat the bread"]


def test_a_spawned_process_gets_the_same_goals(cached_source):
    envs = SubprocVecEnv([functools.partial(make_spawnable_room(), cached_source)], "spawn")
    envs.reset()
    _, rewards, _, (info,) = envs.step(np.array([0]))
    envs.close()
    assert info["matched_goal"] == "eat the bread" and rewards[0] == pytest.approx(info["bonus"])


def make_spawnable_room():
    """A local function is pickled by value, so the worker does not import this test module."""
    return lambda source: EllmReward(room.Room(), room.caption_state, room.caption_transition, source)


@pytest.mark.slow
def test_the_wrapper_imports_no_environment_or_learner():
    code = "import sys, ellm_wrapper; print(*{name.partition('.')[0] for name in sys.modules})"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gymnasium" in modules and not {"ellm_envs", "minigrid", "stable_baselines3", "crafter"} & set(modules)
