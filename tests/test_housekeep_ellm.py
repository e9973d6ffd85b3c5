"""ELLM on Housekeep: goals, rewards and runs."""

import json
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import rnd_dqn
from conftest import ROOM, assert_resume_changes_nothing, build_agent, get_exit_message, read_outcome, read_replay

import ellm_dqn_housekeep as ellm
from ellm_envs.audit import HousekeepAudit
from ellm_envs.housekeep import env as housekeep_env
from ellm_envs.housekeep.physics import DOWN, FORWARD, GRAB, LEFT, RIGHT, UP
from ellm_utils.language_model import LanguageModel

TURN_AROUND = [LEFT] * 9


@pytest.fixture
def make_args(make_args, goals_file, home_file):
    """The model's scores are correct, unless a test overwrites them."""
    goals_file.write_text(json.dumps({"Mug": {"kitchen shelf": 0.9, "kitchen table": 0.2}}))
    return lambda *name, **changes: make_args(*name, **dict(script=ellm, scene=str(home_file)) | changes)


def play(args, *actions):
    """The caption and reward of each grab or release, and the last state's caption and goals."""
    agent, events = build_agent(args), []
    info = agent.envs.reset()[1]
    for action in actions:
        goals = ellm.suggest_goals(agent, info)
        info = agent.envs.step([action])[4]["final_info"]
        captions = ellm.caption_transitions(info, agent.envs)
        rewards = agent.goal_reward.compute_rewards(goals.texts, captions, info)
        events += [(captions[0], pytest.approx(rewards[0]))] * (action == GRAB)
    return events, " ".join(ellm.caption_states(info, agent.envs.subjects)[0]), ellm.suggest_goals(agent, info).texts[0]


def test_captions_and_goals_follow_what_was_seen(make_args):
    assert play(make_args())[1:] == ("You see kitchen table. You see mug. You face mug.", ("pick up mug",))
    assert play(make_args(), GRAB)[1:] == ("You see kitchen table. You have mug.", ())
    _, caption, goals = play(make_args(), GRAB, *TURN_AROUND * 2)
    assert "kitchen shelf" not in caption and goals == ("place mug on kitchen shelf",)


def test_an_object_pays_for_one_pick_and_one_suggested_placement(make_args):
    assert play(make_args(), GRAB, GRAB, DOWN, GRAB, UP, GRAB, *TURN_AROUND, GRAB)[0] == [
        *[("pick up mug", 1), (None, 0), ("place mug on kitchen table", -0.1)],
        *[("pick up mug", 0), ("place mug on kitchen shelf", 1)],
    ]


@pytest.mark.parametrize(("once", "expected"), [(True, [1, 1, -0.1, -0.1]), (False, [1, 1, 1, 1])])
def test_novelty_pays_any_move_once(make_args, once, expected):
    args = make_args(goals="novelty", goals_file=None, once_per_episode=once)
    assert [reward for _, reward in play(args, *[GRAB, DOWN, GRAB, UP] * 2)[0]] == expected


def test_a_wrong_model_is_followed_and_only_the_oracle_reads_the_truth(make_args, goals_file):
    goals_file.write_text('{"mug": {"kitchen table": 1}}')
    agent = build_agent(make_args())
    envs, audit = agent.envs, HousekeepAudit(agent.get_accepted_places()[0])
    info = envs.reset()[1]
    assert audit.measure(info, 0) == {"success_rate": 0, "model_success_rate": 1}
    assert audit.summarize(envs) == {"match_accuracy": 0, "mismatch_accuracy": 0, "goals": {}}
    del info["truth"]
    assert ellm.suggest_goals(agent, info).texts == [()]
    assert play(make_args(goals="oracle", goals_file=None))[2] == ("pick up mug",)


@pytest.mark.parametrize(
    ("changes", "is_marked"), [({}, True), (dict(goal_marks=False), False), (dict(goal_input=False), False)]
)
def test_what_a_goal_names_is_marked_in_the_view(make_args, changes, is_marked):
    agent = build_agent(make_args(**changes))
    obs, info = agent.envs.reset()
    is_mug = (obs == agent.envs.names.index("mug")) & (np.arange(170) < 81)
    marked = agent.build_inputs(obs, info, [()], ellm.suggest_goals(agent, info)).obs
    assert is_mug.any() and marked.dtype == np.uint8
    assert np.array_equal(marked, np.where(is_mug & is_marked, 255, obs))


def test_exploration_grabs_only_at_what_a_goal_names(make_args):
    agent, actions = build_agent(make_args(), 3), np.full(3, LEFT)
    agent.envs.step([UP, RIGHT, UP])
    info = agent.envs.step([UP, RIGHT, DOWN])[4]
    ellm.sample_aimed_actions(agent, actions, ellm.suggest_goals(agent, info), info, 1)
    assert actions.tolist() == [LEFT, LEFT, GRAB]


@pytest.mark.parametrize(("memory", "expected"), [(True, ("pick up mug",)), (False, ())])
def test_an_object_stays_a_goal_when_it_is_out_of_view(make_args, memory, expected):
    assert play(make_args(memory=memory), *TURN_AROUND)[2] == expected


def play_with_memory(args, *actions):
    """Each action's progress, visit and sight reward before scaling, and the nearest target and features at the end."""
    agent, visit_bonus, rewards = build_agent(args), ellm.VisitBonus(), []
    info = agent.envs.reset()[1]
    for action in actions:
        del info["truth"]
        targets = ellm.suggest_goals(agent, info).targets
        previous_info, info = info, agent.envs.step([action])[4]
        progress = ellm.compute_progress_rewards(agent.memory, targets, previous_info, info)
        rewards.append(
            [*progress, *visit_bonus.compute_rewards(agent, info), *ellm.compute_sight_rewards(agent.memory, info)]
        )
    targets = ellm.suggest_goals(agent, info).targets
    features = ellm.encode_memory(agent, info["pose"], targets, agent.goal_reward.was_placed)
    return np.transpose(rewards), ellm.locate_nearest_targets(agent.memory, info["pose"], targets), features


def test_the_target_features_point_at_a_remembered_target(make_args):
    _, points, features = play_with_memory(make_args(), *[LEFT] * 5)
    assert points[0] == pytest.approx([2, 3.6, 0], abs=0.01)  # the mug's near side
    assert features[1][0, 4] == pytest.approx(np.sin(np.radians(-100)), abs=1e-4)
    assert np.hstack(features).shape[1] + 96 == ellm.count_features(make_args())
    assert play_with_memory(make_args(memory=False, pose_input=False))[2] == []


def test_progress_rewards_approaching_and_a_round_trip_earns_nothing(make_args):
    progress = play_with_memory(make_args(), FORWARD, *TURN_AROUND, FORWARD, *TURN_AROUND)[0][0]
    assert progress[0] == pytest.approx(1, abs=1e-2) and progress.sum() == pytest.approx(0, abs=1e-2)


def test_new_cells_and_new_sights_are_rewarded_once_per_episode(make_args):
    _, visits, sights = play_with_memory(make_args(), *[FORWARD] * 3, *TURN_AROUND, *[FORWARD] * 2, *TURN_AROUND * 2)[0]
    assert visits[visits > 0].tolist() == sights[sights > 0].tolist() == [1]


def test_hiding_the_goals_changes_no_reward(make_args):
    columns = []
    for goal_input in (True, False):  # every action is random, so both runs play alike
        settings = dict(goal_input=goal_input, total_timesteps=400, end_e=1, fade_to=1, eval_episodes=1)
        ellm.main(args := make_args(str(goal_input), **settings))
        columns.append(read_replay(args.run_dir))
    record = json.loads(read_outcome(args.run_dir)[1].splitlines()[0])
    assert record["progress_reward"] != 0 and {"visit_reward", "sight_reward", "goal_reward"} <= set(record)
    assert columns[0][3].equal(columns[1][3]) and not columns[0][1].equal(columns[1][1])


@pytest.mark.parametrize("script", [ellm, rnd_dqn])
def test_only_evaluation_ends_when_the_home_is_tidy(home_file, script):
    args = script.Args(scene=str(home_file), **{} if script is ellm else {"env": "housekeep"})
    for evaluation in (False, True):
        envs = script.make_envs(args, 1, evaluation)
        envs.reset()
        *_, terminations, _, info = [envs.step([action]) for action in (GRAB, *TURN_AROUND, GRAB)][-1]
        assert info["final_info"]["truth"]["success_rate"][0] == 1 and terminations[0] == evaluation


def test_a_stalled_episode_is_truncated(make_args):
    ellm.main(args := make_args(stall_steps=20, total_timesteps=400, eval_episodes=1))
    lengths = [json.loads(line)["length"] for line in read_outcome(args.run_dir)[1].splitlines()]
    terminations, truncations = read_replay(args.run_dir)[4:]
    assert min(lengths) == 21 and max(lengths) <= 40 and truncations.sum() == len(lengths) and not terminations.any()


def test_a_real_model_is_asked_twice_per_object_and_once_per_kind_of_furniture(make_args, monkeypatch):
    cold = make_args("cold", scene=None, goals_file=None)
    assert ellm.main(cold)["llm_queries"] == 2 * 4 + 8
    scores = json.loads(Path(cold.run_dir, "goals.json").read_text())
    assert all(len(row) == 8 and min(row.values()) < 0.5 and max(row.values()) == 1 for row in scores.values())
    assert scores["novel"] != scores["milk"]
    monkeypatch.setattr(LanguageModel, "backend", None)
    warm = make_args("warm", scene=None, goals_file=None)
    assert ellm.main(warm)["llm_queries"] == 0 and read_outcome(warm.run_dir) == read_outcome(cold.run_dir)


@pytest.mark.parametrize("changes", [dict(obs="pixels"), dict(goals="novelty", goals_file=None)])
def test_an_extended_run_equals_an_uninterrupted_one(make_args, changes):
    assert_resume_changes_nothing(make_args, 160, 320, ellm, **changes)


def test_a_run_does_not_resume_in_an_edited_home(make_args, home_file):
    ellm.main(make_args())
    home_file.write_text(ROOM.replace("start = [2, 2]", "start = [1, 2]"))
    assert "--scene was" in get_exit_message(make_args(resume=True))


@pytest.mark.parametrize(
    ("changes", "goals", "cause"),
    [
        (dict(scene="nowhere.toml"), "", "nowhere.toml"),
        (dict(scene="Rs_int", data_dir="nowhere"), "", "nowhere has no"),
        (dict(goals="oracle"), "", "--goals-file needs --goals llm"),
        ({}, '{"cup": {"kitchen shelf": 1}}', "no entry for mug"),
        ({}, '{"mug": {"kitchen shelv": 1}}', "kitchen shelv"),
        ({}, '{"mug": {"kitchen shelf": 0}}', "no usable goal"),
        ({}, '{"mug": {"kitchen shelf": 1, "kitchen table": 1}}', "no object is misplaced"),
        ({}, '{"mug": {"kitchen table": 1}}', "no object is misplaced"),
    ],
)
def test_bad_input_is_refused(make_args, goals_file, changes, goals, cause):
    goals_file.write_text(goals)
    assert cause in get_exit_message(make_args(**changes))


@pytest.mark.slow
def test_the_robot_learns_to_tidy(make_args, monkeypatch):
    """Evaluation takes no help from the goals. The video ends when the room is tidy."""
    monkeypatch.setattr(housekeep_env, "MAX_EPISODE_STEPS", 100)
    settings = dict(num_envs=8, batch_size=64, buffer_size=20_000, exploration_steps=5000, eval_episodes=10)
    settings |= dict(fade_steps=16_000, stall_steps=60, tau=0.2, train_frequency=10)  # for so short a run
    assert ellm.main(make_args("control", total_timesteps=8, **settings))["success_rate"] < 0.5
    args = make_args(total_timesteps=16_000, capture_video=True, **settings)
    summary = ellm.main(args)
    assert summary["success_rate"] == summary["model_success_rate"] >= 0.9
    assert set(summary["goals"]) == {"pick up mug", "place mug on kitchen shelf"}
    assert all(counts["suggested"] and counts["rewarded"] for counts in summary["goals"].values())
    assert json.loads(Path(args.run_dir, "episodes.jsonl").read_text().splitlines()[-1])["success_rate"] == 1
    with imageio.get_reader(Path(args.run_dir, "video.mp4")) as video:
        assert video.get_data(5).shape == (288, 928, 3)
