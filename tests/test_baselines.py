"""RND, NovelD and APT: each reward by hand and by behaviour, and runs in both environments."""

import functools
import math

import apt_dqn
import noveld_dqn
import numpy as np
import pytest
import rnd_dqn
import torch
from conftest import assert_resume_changes_nothing, get_exit_message, read_replay

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
from ellm_envs.crafter import state as crafter_state
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_utils.running_statistics import RunningMeanStd

SCRIPTS = [rnd_dqn, noveld_dqn, apt_dqn]


def use_inputs_as_errors(bonus):
    bonus.compute_errors = lambda states: states[:, 0]
    return bonus


def build_column(*numbers):
    return torch.tensor(numbers, dtype=torch.float32)[:, None]


def test_running_statistics_equal_those_of_all_rows_and_normalization_is_clipped():
    rows, statistics = torch.randn(30, 2) * 3 + 7, RunningMeanStd(2)
    for part in rows.split([1, 9, 20]):
        statistics.update(part)
    expected = (rows - rows.mean(dim=0)) / rows.std(dim=0, correction=0)
    assert torch.allclose(statistics.normalize(rows), expected, atol=1e-4)
    assert statistics.normalize(torch.tensor([-1e3, 1e3])).tolist() == [-5, 5]


def test_rnd_divides_by_the_standard_deviation_of_sums_over_time():
    bonus = use_inputs_as_errors(rnd_dqn.Bonus(rnd_dqn.Args(num_envs=2, gamma=0.5), 1))
    bonus(build_column(1, 3))
    deviation = np.std([1, 3, 0.5 * 1 + 4, 0.5 * 3 + 2])
    assert bonus(build_column(4, 2))[0].tolist() == pytest.approx([4 / deviation, 2 / deviation])


def test_noveld_pays_the_rise_in_unsquared_error_on_first_visits():
    bonus = use_inputs_as_errors(noveld_dqn.Bonus(noveld_dqn.Args(alpha=0.5), 1))
    rewards = bonus(build_column(4, 100, 4), build_column(9, 9, 9), torch.tensor([True, True, False]))[0]
    assert rewards.tolist() == [3 - 0.5 * 2, 0, 0]


def test_apt_pays_the_log_distance_to_the_nearest_neighbours():
    bonus = apt_dqn.Bonus(apt_dqn.Args(neighbours=2, particles=4), 64)
    bonus.encoder, bonus.input_statistics.normalize = torch.nn.Identity(), lambda states: states
    bonus.particles = build_column(-2, -1.5, 3, 4) * torch.eye(64)[0]
    states = build_column(-1, 1) * torch.eye(64)[0]
    expected = np.array([math.log(1 + (0.5 + 1) / 2), math.log(1 + (2 + 2.5) / 2)])
    assert bonus(states, torch.tensor([0, 0]), states)[0].tolist() == pytest.approx(expected / expected.mean())
    assert bonus.particles[:, 0].tolist() == [-1, 1, -2, -1.5]


def test_apt_does_not_reward_an_environment_for_repeating_its_last_states():
    args = apt_dqn.Args()
    bonus, history = apt_dqn.Bonus(args, 8), torch.randn(18, args.num_envs, 8)
    history[-1, 0] = history[-9, 0]  # a cycle through the seven verbs is shorter than this
    for states in history:
        rewards = bonus(states, torch.zeros(args.num_envs, dtype=torch.long), states)[0]
    assert rewards[0] < 0.2 * rewards.mean()


@pytest.mark.parametrize("script", SCRIPTS)
def test_familiar_states_pay_less_than_new_ones(script):
    torch.manual_seed(0)
    bonus = script.Bonus(script.Args(num_envs=16), 20)
    optimizer, actions = torch.optim.Adam(bonus.parameters(), 1e-3), torch.arange(16)
    familiar, new = torch.randn(2, 16, 20)

    def compute_bonus(states):
        arguments = {rnd_dqn: [states], noveld_dqn: [familiar, states, 1], apt_dqn: [familiar, actions, states]}
        return bonus(*arguments[script])

    first_loss = compute_bonus(familiar)[1].item()
    for _ in range(40):
        optimizer.zero_grad()
        (loss := compute_bonus(familiar)[1]).backward()
        optimizer.step()
    rewards = compute_bonus(torch.cat([familiar[:8], new[:8]]))[0]
    assert loss < first_loss / 2 and 2 * rewards[:8].mean() < rewards[8:].mean()


def test_night_noise_is_no_first_visit_but_a_new_episode_is():
    envs, visits = CrafterVectorEnv(obs="pixels"), functools.partial(noveld_dqn.record_visits, [set()])
    first_info, game = envs.reset(seed=0)[1], envs.games[0]
    for obj in game["objects"][1 : game["object_count"]]:
        crafter_state.remove_object(game, obj)
    crafter_state.compact_objects(game)
    game["step"] = 200
    frame, *_, info = envs.step([0])
    same, other = torch.zeros(1, 4), torch.ones(1, 4)
    visits(info, same)
    next_frame, *_, next_info = envs.step([0])
    assert not np.array_equal(frame, next_frame) and not visits(next_info, same).any()
    assert visits(envs.step([1])[4], same).tolist() == [[True], [False]]
    visits(first_info, other)
    assert visits(next_info, same)[1]


@pytest.mark.parametrize("env", ["crafter", "housekeep"])
def test_baselines_see_the_transition_captions_that_ellm_rewards(env, home_file):
    args = rnd_dqn.Args(env=env, scene=str(home_file) if env == "housekeep" else None)
    envs, rng, seen = rnd_dqn.make_envs(args, 64), np.random.default_rng(0), set()
    envs.reset(seed=0)
    for _ in range(100):
        info = envs.step(rng.integers(envs.single_action_space.n, size=64))[4]["final_info"]
        if env == "housekeep":
            expected = ellm_dqn_housekeep.caption_transitions(info, envs)
        else:
            expected = ellm.caption_transitions(info)
        assert ["".join(caption) or None for caption in rnd_dqn.caption_transitions(info, envs)] == expected
        seen.update(expected)
    assert len(seen) > 2


def test_the_language_variant_adds_the_captions_weighted_bonus():
    args = rnd_dqn.Args(language=True, language_weight=0.5, bonus_scale=2.0)
    reward = rnd_dqn.IntrinsicReward(args, CrafterVectorEnv(), 80)
    for bonus, value in zip(reward.bonuses, (1.0, 10.0), strict=True):
        bonus.forward = lambda states, value=value: (torch.full([4], value), torch.zeros((), requires_grad=True))
    states = reward.encode(rnd_dqn.Inputs(np.zeros((4, 80), np.uint8), np.zeros((4, 96))))
    assert reward(states)[0].tolist() == [2 * (1 + 0.5 * 10)] * 4


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("settings", [dict(obs="pixels", language=False), {}, dict(env="housekeep", pose_input=True)])
def test_an_extended_run_equals_an_uninterrupted_one(make_args, script, settings):
    """The replay buffer has wrapped around by the time of the interruption."""
    settings = settings | dict(num_envs=5, buffer_size=100, eval_episodes=1)
    settings |= dict(particles=8) if script is apt_dqn else {}
    summary = assert_resume_changes_nothing(make_args, 150, 250, script, **settings)
    assert ("success_rate" in summary) == ("env" in settings) != ("achievements_per_episode" in summary)
    text = read_replay(make_args("whole").run_dir)[1]
    assert text[:, :48].any() and (text[:, 96:] if "env" in settings else text[:, 48:]).any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(scene="Rs_int"), "--scene is an option of housekeep"),
        (dict(env="housekeep", rules="stock"), "--rules is an option of crafter"),
        (dict(language=True, caption_input=False), "--language needs the caption"),
        (dict(neighbours=5000), "--particles"),
    ],
)
def test_bad_input_is_refused(make_args, changes, cause):
    assert cause in get_exit_message(make_args(script=apt_dqn, **changes))
