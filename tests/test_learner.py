"""Replay, the network, exploration, the update and its schedule."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import build_agent, read_replay

import ellm_dqn_crafter as ellm
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTIONS, THINGS
from ellm_utils.acceleration import embed_and_pool
from ellm_utils.checkpoint import read_checkpoint


def sample_transitions(args, step_count, terminated=(), truncated=()):
    """Step t of environment e has observation (t, e) and reward t + 1; environment 0 ends at the given steps."""
    buffer = ellm.ReplayBuffer(args, np.zeros((2, 2), np.uint8), 1)
    for step in range(step_count):
        buffer.add([(step, 0), (step, 1)], 0, 0, step + 1, [step in terminated, False], [step in truncated, False])
    batch = buffer.sample()
    starts, ends = (map(tuple, inputs.obs.tolist()) for inputs in (batch.inputs, batch.next_inputs))
    return list(zip(starts, zip(ends, batch.returns, batch.discounts)))


def test_n_step_sums_stop_at_terminations_and_bootstrap_before_truncations():
    args = ellm.Args(num_envs=2, n_step=3, gamma=0.5, batch_size=500, buffer_size=100)
    transitions = dict(sample_transitions(args, 14, terminated=[3], truncated=[8]))
    assert transitions[0, 0] == ((3, 0), 1 + 2 / 2 + 3 / 4, 1 / 8)
    assert transitions[1, 0][1:] == (2 + 3 / 2 + 4 / 4, 0)
    assert transitions[3, 0][1:] == (4, 0)
    assert transitions[3, 1] == ((6, 1), 4 + 5 / 2 + 6 / 4, 1 / 8)
    assert transitions[6, 0] == ((8, 0), 7 + 8 / 2, 1 / 4)  # step 9 is another world's
    assert (8, 0) not in transitions and (8, 1) in transitions


def test_sampling_is_uniform_over_steps_and_never_wraps_past_the_newest():
    args = ellm.Args(num_envs=2, n_step=3, buffer_size=20, batch_size=14_000, rare_share=0)
    sample = sample_transitions(args, 25, terminated=[15, 16, 17])
    starts, counts = np.unique([start for start, _ in sample], axis=0, return_counts=True)
    assert starts.tolist() == [[step, env] for step in range(15, 22) for env in (0, 1)]
    assert counts.max() < 1.25 * counts.min()


def test_a_share_of_each_batch_leads_up_to_the_highest_rewards():
    args = ellm.Args(num_envs=2, n_step=1, buffer_size=400, batch_size=1000, rare_share=0.02, fade_to=1)
    buffer = ellm.ReplayBuffer(args, np.zeros((2, 1)), 1)
    for step in range(300):  # the oldest row left is step 100, which has no predecessor
        buffer.add(step, 0, 0, [step == 150, step == 100], False, False)
    steps = buffer.sample().inputs.obs[:, 0]
    assert set(steps[:20].tolist()) == {100, 149, 150} and len(set(steps[20:].tolist())) > 190


def test_large_actions_and_float_observations_are_stored_whole():
    buffer = ellm.ReplayBuffer(ellm.Args(num_envs=1, buffer_size=9, n_step=1), np.zeros((1, 1), np.float32), 1)
    for _ in range(2):
        buffer.add([[1000.5]], 0, [300], 0, False, False)
    batch = buffer.sample()
    assert (batch.inputs.obs[0, 0], batch.actions[0]) == (1000.5, 300)


def test_frames_are_subsampled_tile_by_tile():
    frame = np.zeros((1, 64, 64, 3), np.uint8)
    frame[0, 7:14, 14:21] = 10, 20, 30
    (tiles,) = ellm.PixelEncoder.preprocess(frame)
    assert tiles.any(axis=1).nonzero()[0].tolist() == [11] and tiles[11, :4].tolist() == [10, 20, 30, 10]


@pytest.mark.parametrize(("gap", "double_q", "next_value"), [(0, True, 0.5), (0.5, True, 0.5), (0.5, False, 0.9)])
def test_the_td_target(gap, double_q, next_value):
    class ConstantNetwork(torch.nn.Module):
        def __init__(self, *values):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.tensor(values))

        def forward(self, inputs):
            return self.bias[None]

    online, target = ConstantNetwork(0.0, 0.4, 0.2), ConstantNetwork(0.9, 0.5, 0.7)
    batch = ellm.Batch(None, None, actions=np.array([2]), returns=np.array([0.3]), discounts=np.array([0.8]))
    optimizer = torch.optim.SGD(online.parameters(), 1)
    losses = ellm.update_q_network(ellm.Args(action_gap=gap, double_q=double_q), online, target, optimizer, batch)
    error = 0.3 + 0.8 * next_value - gap * (0.4 - 0.2) - 0.2
    assert losses["losses/td_loss"] == pytest.approx(error**2 / 2)
    assert online.bias.tolist() == pytest.approx([0, 0.4, 0.2 + error])


@pytest.mark.parametrize("code_count", [5, 256])
def test_the_fast_pooled_embedding_equals_the_plain_one(code_count):
    embedding, pooling = torch.nn.Embedding(code_count, 3), ellm.build_pooling((9, 7), 2)
    codes = torch.randint(code_count, (4, 63), dtype=torch.uint8)
    outputs = embed_and_pool(embedding, codes, pooling), pooling @ embedding(codes.long())
    gradients = [torch.autograd.grad(output.square().sum(), embedding.weight)[0] for output in outputs]
    assert torch.allclose(*outputs, atol=1e-4) and torch.allclose(*gradients, rtol=1e-4, atol=1e-3)
    with pytest.raises(IndexError):
        embed_and_pool(embedding, torch.full((1, 63), code_count), pooling)


def test_the_target_network_shares_no_weight_with_the_online_one(make_args):
    checkpoints = []
    for steps in (4, 200):
        ellm.main(args := make_args(f"run{steps}", total_timesteps=steps, target_network_frequency=10**6))
        checkpoints.append(read_checkpoint(args.run_dir))
    for name, weights in checkpoints[0]["q_network"].items():
        assert torch.equal(weights, checkpoints[1]["target_network"][name])
        assert not torch.equal(weights, checkpoints[1]["q_network"][name])


@pytest.mark.parametrize("tau", [0.25, 1])
def test_the_target_network_moves_by_tau(make_args, tau):
    checkpoints = []
    for steps in (4, 252):  # the second run ends with its first update of the target network
        ellm.main(args := make_args(f"run{steps}", total_timesteps=steps, tau=tau, eval_episodes=1))
        checkpoints.append(read_checkpoint(args.run_dir))
    initial, online = (checkpoint["q_network"]["head.weight"] for checkpoint in checkpoints)
    assert not torch.allclose(initial, online)
    assert torch.allclose(checkpoints[1]["target_network"]["head.weight"], initial + tau * (online - initial))


@pytest.mark.parametrize(("fovea", "single_count"), [(2, 13), (7, 63)])
def test_pooling_misses_no_cell_but_reads_only_near_ones_alone(fovea, single_count):
    weights = ellm.build_pooling((9, 7), fovea)
    assert len(weights) == single_count + 8
    assert (weights[:single_count].sum(dim=1) == 1).all() and (weights.sum(dim=0) > 0).all()


@pytest.mark.parametrize(("fade_steps", "decay"), [(200, 0.2), (792, 0.6)])
def test_the_learning_rate_decays_and_then_holds(make_args, fade_steps, decay):
    ellm.main(args := make_args(fade_steps=fade_steps, fade_to=0.2, learning_rate=0.001))
    assert read_checkpoint(args.run_dir)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.001 * decay, rel=0.01)


def test_only_actions_that_neither_move_nor_earn_have_a_cost(make_args):
    columns = []
    for cost in (0, 0.25):
        ellm.main(args := make_args(f"run{cost}", idle_cost=cost, learning_starts=10**6))
        columns.append(read_replay(args.run_dir))
    actions, rewards = (column.numpy() for column in columns[0][2:4])
    is_move = np.char.startswith(np.array(ACTIONS["verb-noun"])[actions], "move")
    is_idle = ~is_move & (rewards == 0)
    assert is_move.any() and is_idle.any() and rewards.any()
    assert np.array_equal(columns[1][3], np.where(is_idle, -0.25, rewards))


@pytest.mark.parametrize(("num_envs", "steps"), [(1, 480), (7, 700), (30, 1500)])
def test_schedules_and_lengths_count_steps_with_any_num_envs(make_args, num_envs, steps):
    args = make_args(num_envs=num_envs, total_timesteps=steps, learning_starts=420, train_frequency=20)
    ellm.main(args)
    checkpoint = read_checkpoint(args.run_dir)
    assert {state["step"].item() for state in checkpoint["optimizer"]["state"].values()} == {(steps - 420) // 20}
    lengths = [json.loads(line)["length"] for line in Path(args.run_dir, "episodes.jsonl").read_text().splitlines()]
    assert lengths and sum(lengths) + checkpoint["statistics"]["lengths"].sum() == steps


def test_each_term_of_the_trained_reward_is_logged(make_args):
    ellm.main(args := make_args(num_envs=1, total_timesteps=41, goal_e=0.9))
    record = json.loads(Path(args.run_dir, "episodes.jsonl").read_text().splitlines()[0])
    trained_return = read_replay(args.run_dir)[3][: record["length"]].sum().item()
    assert record["goal_reward"] > 0 and record["idle_cost"] > 0
    assert record["goal_reward"] - record["idle_cost"] == pytest.approx(record["intrinsic_reward"], abs=2e-3)
    assert record["intrinsic_reward"] == pytest.approx(trained_return, abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "faced", "rate", "expected"),
    [
        (dict(goal_e=0.8, aim_e=0), "tree", 1, {"noop": 0.2, "sleep": 0.1, "chop tree": 0.3, "place stone": 0.4}),
        (dict(goal_e=0), "tree", 0, {"noop": 0.5, "chop tree": 0.5}),
        (dict(goal_e=0), "tree", 1, {"noop": 1}),  # every episode achieves it already
        (dict(goal_e=0), "cow", 0, {"noop": 1}),
        (dict(goal_e=0), "", 0, {"noop": 1}),
        # Only the game's rules say that `do` chops a tree, so no action is found for that goal.
        (dict(goal_e=0.8, actions="stock"), "tree", 0, {"noop": 0.5, "sleep": 0.1, "place_stone": 0.4}),
    ],
)
def test_goal_actions_are_found_by_name_and_drawn_in_proportion_to_their_reward(
    make_args, settings, faced, rate, expected
):
    agent, actions = build_agent(args := make_args(**settings)), np.zeros(4000, int)
    agent.envs.num_envs = len(actions)
    goals = [{}] + [{"sleep": 0.25, "chop the tree": 0.75, "place stone": 1}] * 3999
    agent.achievement_rates |= dict.fromkeys(goals[1], rate)
    ellm.sample_goal_actions(agent, actions, goals, args.goal_e)
    ellm.sample_aimed_actions(agent, actions, goals, {"target": np.tile(np.array(THINGS) == faced, (4000, 1))})
    shares = {ACTIONS[args.actions][action]: np.mean(actions == action) for action in set(actions[1:])}
    assert actions[0] == 0 and shares == pytest.approx(expected, abs=0.03)


def test_a_random_move_is_repeated_for_2_to_11_steps():
    agent, plans = SimpleNamespace(envs=CrafterVectorEnv(300), rng=np.random.default_rng(0)), {}
    steps = np.zeros((15, 300), int)
    for step, actions in enumerate(steps):
        ellm.sample_repeated_moves(agent, actions, plans, float(step == 0))
    assert set((steps > 0).sum(axis=0)) == set(range(2, 12)) and ((steps == steps[0]) | (steps == 0)).all()
    assert {ACTIONS["stock"][action] for action in steps[0]} == {"move_left", "move_right", "move_up", "move_down"}


@pytest.mark.slow
def test_the_agent_learns_what_is_suggested(tmp_path, cache_dir, goals_file):
    """A table needs wood, so it takes two learned skills. Evaluation draws no actions from the goals."""
    settings = dict(cache_dir=str(cache_dir), goals_file=str(goals_file), exploration_steps=20_000, eval_episodes=30)
    settings |= dict(num_envs=64, train_frequency=64, target_network_frequency=256)
    rates = ellm.main(ellm.Args(run_dir=str(tmp_path / "run"), total_timesteps=80_000, **settings))["achievement_rates"]
    assert rates["collect_wood"] > 0.5 and rates["place_table"] > 0.5  # random play places a table in under 0.1
