"""Replay, the network, exploration, the update and its schedule."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ellm_dqn_crafter as ellm
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter_names import ACTIONS, PHRASES, THINGS
from ellm_envs.frames import flatten_observations
from ellm_utils.acceleration import CodeEmbedding, sum_vectors
from ellm_utils.checkpoint import read_checkpoint


def sample_transitions(args, step_count, terminated=(), truncated=()):
    """Step t of environment e has observation (t, e) and reward t + 1; environment 0 ends at the given steps."""
    buffer = ellm.ReplayBuffer(args, torch.zeros(2, 2, dtype=torch.uint8))
    for step in range(step_count):
        buffer.add([(step, 0), (step, 1)], 0, 0, step + 1, [step in terminated, False], [step in truncated, False])
    obs, _, next_obs, _, _, *numbers = (column.tolist() for column in buffer.sample(np.random.default_rng(0)))
    return [
        (tuple(first), (tuple(second), *rest)) for first, second, *rest in zip(obs, next_obs, *numbers, strict=True)
    ]


def test_n_step_sums_stop_at_terminations_and_bootstrap_before_truncations():
    args = ellm.Args(num_envs=2, n_step=3, gamma=0.5, batch_size=500, buffer_size=100)
    transitions = dict(sample_transitions(args, 14, terminated=[3], truncated=[8]))
    assert transitions[0, 0] == ((3, 0), 1 + 2 / 2 + 3 / 4, 1 / 8, True)
    assert transitions[1, 0][1:] == (2 + 3 / 2 + 4 / 4, 0, True)
    assert transitions[3, 0][1:] == (4, 0, True)
    assert transitions[3, 1] == ((6, 1), 4 + 5 / 2 + 6 / 4, 1 / 8, True)
    assert transitions[6, 0] == ((8, 0), 7 + 8 / 2, 1 / 4, True)  # step 9 is another world's
    assert transitions[8, 0][3] is False


def test_sampling_is_uniform_over_steps_and_never_wraps_past_the_newest():
    args = ellm.Args(num_envs=2, n_step=3, buffer_size=20, batch_size=14_000, rare_share=0)
    sample = sample_transitions(args, 25, terminated=[15, 16, 17])
    starts, counts = np.unique([start for start, _ in sample], axis=0, return_counts=True)
    assert starts.tolist() == [[step, env] for step in range(15, 22) for env in (0, 1)]
    assert counts.max() < 1.25 * counts.min()


def test_a_share_of_each_batch_leads_up_to_the_highest_rewards():
    args = ellm.Args(num_envs=2, n_step=1, buffer_size=400, batch_size=1000, rare_share=0.02, fade_to=1)
    buffer = ellm.ReplayBuffer(args, torch.zeros(2, 1))
    for step in range(300):  # the oldest row left is step 100, which has no predecessor
        buffer.add(step, 0, 0, [step == 150, step == 100], False, False)
    rows = buffer.sample_rows(np.random.default_rng(0))
    steps = buffer.obs[rows, 0]
    assert set(steps[:20].tolist()) == {100, 149, 150} and len(set(steps[20:].tolist())) > 190


def test_large_actions_and_float_observations_are_stored_whole():
    buffer = ellm.ReplayBuffer(ellm.Args(num_envs=1, buffer_size=9), torch.zeros(1, 1))
    buffer.add([[1000.5]], 0, [300], 0, False, False)
    assert (buffer.obs[0].item(), buffer.actions[0].item()) == (1000.5, 300)


def test_frames_are_flattened_tile_by_tile_and_other_sizes_are_refused():
    frame = np.zeros((1, 64, 64, 3), np.uint8)
    frame[0, 7:14, 14:21] = 10, 20, 30
    cells = flatten_observations(frame).reshape(81, 49)
    assert cells.any(axis=1).nonzero()[0].tolist() == [11] and set(cells[11]) == {10, 20, 30}
    with pytest.raises(ValueError, match=r"not \(84, 84, 3\)"):
        flatten_observations(np.zeros((1, 84, 84, 3), np.uint8))


@pytest.mark.parametrize(("gap", "double_q", "next_value"), [(0, True, 0.5), (0.5, True, 0.5), (0.5, False, 0.9)])
def test_the_td_target(gap, double_q, next_value):
    def build_constant_network(*values):
        layer = torch.nn.Bilinear(1, 1, len(values))
        layer.bias.data = torch.tensor(values)
        return layer

    online, target = build_constant_network(0.0, 0.4, 0.2), build_constant_network(0.9, 0.5, 0.7)
    batch = [*torch.zeros(4, 1, 1), torch.tensor([2]), torch.tensor([0.3]), torch.tensor([0.8]), torch.ones(1)]
    optimizer = torch.optim.SGD(online.parameters(), 1)
    losses = ellm.update_q_network(ellm.Args(action_gap=gap, double_q=double_q), online, target, optimizer, batch)
    error = 0.3 + 0.8 * next_value - gap * (0.4 - 0.2) - 0.2
    assert losses["losses/td_loss"].item() == pytest.approx(error**2 / 2)
    assert online.bias.tolist() == pytest.approx([0, 0.4, 0.2 + error])


def test_acting_sampling_and_updating_never_read_a_tensors_value():
    """A meta tensor has no value, so any host synchronization raises."""
    args = ellm.Args(device="meta", num_envs=2, buffer_size=20)
    network = ellm.QNetwork(args, CrafterVectorEnv()).to("meta")
    obs, text = torch.zeros(2, 80, dtype=torch.uint8, device="meta"), torch.zeros(2, 96, device="meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ellm, "require_memory", lambda *_: None)
        buffer = ellm.ReplayBuffer(args, obs)
    buffer.step_count = 20
    optimizer = torch.optim.SGD(network.parameters(), 1)
    losses = ellm.update_q_network(args, network, network, optimizer, buffer.sample(np.random.default_rng(0)))
    assert losses["losses/td_loss"].is_meta and ellm.select_actions(network, obs, text).shape == (2,)


def test_the_accelerated_operations_equal_the_plain_ones():
    embedding, codes = CodeEmbedding(5, 3), torch.tensor([[0, 4, 4], [2, 1, 4]])
    outputs = embedding(codes), torch.nn.functional.embedding(codes, embedding.weight)
    gradients = [torch.autograd.grad(output.square().sum(), embedding.weight)[0] for output in outputs]
    assert torch.equal(*outputs) and torch.allclose(*gradients)
    vectors = {"a": np.array([1, 2]), "b": np.array([10, 20])}
    assert sum_vectors([("a", "b"), (), ("b", "b")], vectors.get, 2).tolist() == [[11, 22], [0, 0], [20, 40]]
    assert sum_vectors([()], vectors.get, 2).tolist() == [[0, 0]]


def test_the_target_network_shares_no_weight_with_the_online_one(make_args):
    checkpoints = []
    for steps in (4, 1200):
        ellm.main(args := make_args(f"run{steps}", total_timesteps=steps, target_network_frequency=10**6))
        checkpoints.append(read_checkpoint(args.run_dir))
    for name, weights in checkpoints[0]["q_network"].items():
        assert torch.equal(weights, checkpoints[1]["target_network"][name])
        assert not torch.equal(weights, checkpoints[1]["q_network"][name])


@pytest.mark.parametrize(("tau", "expected"), [(0.25, 2), (1, 5)])
def test_the_target_network_moves_by_tau(tau, expected):
    target, online = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    target.weight.data[:], online.weight.data[:] = 1, 5
    ellm.update_target_network(target, online, tau)
    assert (target.weight.item(), online.weight.item()) == (expected, 5)


@pytest.mark.parametrize(("fovea", "single_count"), [(2, 13), (7, 63)])
def test_pooling_misses_no_cell_but_reads_only_near_ones_alone(fovea, single_count):
    weights = ellm.build_pooling_matrix((9, 7), fovea)
    assert len(weights) == single_count + 8
    assert (weights[:single_count].sum(dim=1) == 1).all() and (weights.sum(dim=0) > 0).all()


@pytest.mark.parametrize(("fade_steps", "decay"), [(600, 0.2), (2400, 0.6)])
def test_the_learning_rate_decays_and_then_holds(make_args, fade_steps, decay):
    ellm.main(args := make_args(fade_steps=fade_steps, fade_to=0.2, learning_rate=0.001))
    assert read_checkpoint(args.run_dir)["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.001 * decay, rel=0.01)


def test_only_actions_that_neither_move_nor_earn_have_a_cost(make_args):
    columns = []
    for cost in (0, 0.25):
        ellm.main(args := make_args(f"run{cost}", idle_cost=cost, learning_starts=10**6))
        columns.append(read_checkpoint(args.run_dir)["replay_buffer"]["filled_columns"])
    actions, rewards = (column.numpy() for column in columns[0][2:4])
    is_move = np.char.startswith(np.array(ACTIONS["verb-noun"])[actions], "move")
    is_idle = ~is_move & (rewards == 0)
    assert is_move.any() and is_idle.any() and rewards.any()
    assert np.array_equal(columns[1][3], np.where(is_idle, -0.25, rewards))


@pytest.mark.parametrize(("num_envs", "steps", "target_updates"), [(1, 1260, 4), (7, 2100, 7), (30, 6300, 24)])
def test_schedules_and_lengths_count_steps_with_any_num_envs(make_args, monkeypatch, num_envs, steps, target_updates):
    args, calls = make_args(num_envs=num_envs, total_timesteps=steps, learning_starts=420, train_frequency=20), []
    monkeypatch.setattr(ellm, "update_target_network", lambda *networks: calls.append(networks))
    ellm.main(args)
    checkpoint = read_checkpoint(args.run_dir)
    assert {state["step"].item() for state in checkpoint["optimizer"]["state"].values()} == {(steps - 420) // 20}
    assert len(calls) == target_updates
    lengths = [json.loads(line)["length"] for line in Path(args.run_dir, "episodes.jsonl").read_text().splitlines()]
    assert lengths and sum(lengths) + checkpoint["statistics"]["lengths"].sum() == steps


@pytest.mark.parametrize(
    ("settings", "faced", "rate", "expected"),
    [
        (dict(goal_e=0.8, aim_e=0), "tree", 0, {"noop": 0.2, "sleep": 0.1, "chop tree": 0.3, "place stone": 0.4}),
        (dict(goal_e=0), "tree", 0, {"noop": 0.5, "chop tree": 0.5}),
        (dict(goal_e=0), "tree", 1, {"noop": 1}),  # every episode achieves it already
        (dict(goal_e=0), "cow", 0, {"noop": 1}),
        (dict(goal_e=0), "", 0, {"noop": 1}),
        (
            dict(goal_e=0, aim_after_change=True),
            "",
            0,
            {"noop": 0.5, "sleep": 0.06, "chop tree": 0.19, "place stone": 0.25},
        ),
        (dict(goal_e=0, actions="stock"), "tree", 0, {"noop": 0.5, "do": 0.5}),
        (dict(goal_e=0, actions="stock"), "stone", 0, {"noop": 1}),  # place_stone cannot work on stone
    ],
)
def test_goal_actions_are_drawn_in_proportion_to_their_reward(settings, faced, rate, expected):
    args, goal_rewards = ellm.Args(**{"aim_e": 0.5} | settings), np.zeros((4000, len(PHRASES)))
    goal_rewards[1:, [PHRASES.index(phrase) for phrase in ("sleep", "chop tree", "place stone")]] = 1, 3, 4
    explorer = ellm.Explorer(CrafterVectorEnv(actions=args.actions), np.random.default_rng(0))
    info = {"target": np.tile(np.array(THINGS) == faced, (4000, 1)), "action": {"took_effect": np.ones(4000, bool)}}
    actions = explorer.sample_goal_actions(args, np.zeros(4000, int), info, goal_rewards, np.array(rate), decay=1)
    shares = {ACTIONS[args.actions][action]: np.mean(actions == action) for action in set(actions[1:])}
    assert actions[0] == 0 and shares == pytest.approx(expected, abs=0.03)


def test_a_random_move_is_repeated_for_2_to_11_steps():
    explorer = ellm.Explorer(CrafterVectorEnv(300), np.random.default_rng(0))
    steps = np.array([explorer.sample_repeated_moves(np.zeros(300, int), float(step == 0)) for step in range(15)])
    assert set((steps > 0).sum(axis=0)) == set(range(2, 12)) and ((steps == steps[0]) | (steps == 0)).all()
    assert {ACTIONS["stock"][action] for action in steps[0]} == {"move_left", "move_right", "move_up", "move_down"}


def test_the_agent_learns_what_is_suggested(tmp_path, cache_dir, goals_file):
    """A table needs wood, so it takes two learned skills. Evaluation draws no actions from the goals."""
    settings = dict(cache_dir=str(cache_dir), goals_file=str(goals_file), exploration_steps=20_000, eval_episodes=30)
    settings |= dict(num_envs=64, train_frequency=64, target_network_frequency=256)
    control, trained = (
        ellm.main(ellm.Args(run_dir=str(tmp_path / str(steps)), total_timesteps=steps, **settings))["achievement_rates"]
        for steps in (64, 80_000)
    )
    assert control["place_table"] < 0.2 and trained["collect_wood"] > 0.5 and trained["place_table"] > 0.5
