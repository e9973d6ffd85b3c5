"""The paper's own agent: its frames, reward, prompt and update, and its use by the tools."""

import ellm_paper_dqn as paper
import numpy as np
import pytest
import report
import torch
from conftest import (
    assert_resume_changes_nothing,
    build_agent,
    get_exit_message,
    read_replay,
    resume_run,
    run_script,
    set_up_state,
    step_by_name,
)

import finetune_guided as finetune
from ellm_utils.agent import load_agent
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.language_model import LanguageModel

SMALL = dict(num_envs=2, batch_size=2, learning_starts=20, buffer_size=60, eval_episodes=1, target_network_frequency=30)


def test_replay_rebuilds_the_frame_stacks_that_the_policy_saw():
    """Episodes of several lengths end in both ways, and the buffer wraps around."""
    args, rng = paper.Args(num_envs=2, buffer_size=40, batch_size=60, n_step=1), np.random.default_rng(0)
    stack, buffer = paper.FrameStack(2), paper.ReplayBuffer(args, np.zeros((2, 64, 64), np.uint8), 1)
    episode_steps, stacks = np.zeros(2, int), []
    for step in range(0, 100, 2):
        frames = stack.push(rng.integers(256, size=(2, 64, 64, 3)), {"step": episode_steps})
        stacks += [*frames.copy()]
        terminations, truncations = rng.random((2, 2)) < 0.1
        buffer.add(frames[:, -1], [[step], [step + 1]], 0, 0, terminations, truncations)
        episode_steps = np.where(terminations | truncations, 0, episode_steps + 1)
        if buffer.holds_more_than(0):
            batch = buffer.sample()
            for inputs in batch.inputs, batch.next_inputs:
                assert np.array_equal(inputs.frames, np.array(stacks)[inputs.text[:, 0].astype(int)])
    distinct_frame_counts = {len(np.unique(frames, axis=0)) for frames in batch.inputs.frames}
    assert distinct_frame_counts == {1, 2, 3, 4}


def test_the_default_replay_buffer_needs_under_6_gb(make_args):
    summary = paper.main(make_args(script=paper, total_timesteps=2, **SMALL))
    bytes_per_step = sum(column[0].nbytes for column in read_replay(summary["args"]["run_dir"]))
    assert 4096 < bytes_per_step < 6e9 / paper.Args().buffer_size


@pytest.mark.parametrize(
    ("goal", "settings", "expected"),
    [
        ("chop tree", {}, [1, 0]),
        ("chop tree", dict(once_per_episode=False), [1, 1]),
        ("chop the tree", {}, [0, 0]),
        ("chop the tree", dict(threshold=0.9), [0.98, 0]),
    ],
)
def test_a_goal_is_rewarded_once_and_only_above_the_threshold(make_args, goal, settings, expected):
    agent, rewards = build_agent(make_args(script=paper, **settings)), []
    for step in 0, 1, 0:  # the last is another episode's
        info = set_up_state(agent.envs, "tree") | {"step": [step]}
        agent.goal_reward.filter_goals([[goal, "eat cow"]], info)
        captions = paper.caption_transitions(step_by_name(agent.envs, "chop tree")[4]["final_info"])
        rewards += [*agent.goal_reward.compute_rewards(captions)]
    assert rewards == pytest.approx([*expected, expected[0]], abs=0.01)


@pytest.mark.parametrize("switch", ["caption_input", "goal_input"])
def test_the_caption_and_the_goals_are_each_embedded_as_one_text(make_args, switch):
    agent = build_agent(make_args(script=paper, **{switch: False}))
    inputs = agent.build_inputs(*agent.envs.get_observation(), [("You see cow.", "You have wood.")], [["a", "b"]])
    expected = agent.encoder.embed(["You see cow. You have wood.", "a, b"])
    expected[int(switch == "goal_input")] = 0
    assert inputs.text[0] == pytest.approx(expected.ravel(), abs=1e-5)


def test_the_online_network_selects_the_next_action_and_the_target_network_values_it():
    networks = [paper.QNetwork(4, 1, 2) for _ in range(2)]
    for network, advantages in zip(networks, ([0.1, -0.1], [-0.4, 0.4])):
        network.advantage[-1].bias.data[:] = torch.tensor(advantages)  # black frames leave only the biases
    inputs = paper.Inputs(np.zeros((1, 4, 64, 64), np.uint8), np.zeros((1, 1)))
    batch = paper.Batch(inputs, inputs, np.array([1]), np.array([0.5]), np.array([0.9]))
    loss = paper.update_q_network(*networks, torch.optim.Adam(networks[0].parameters()), batch)
    assert loss.item() == pytest.approx((-0.1 - (0.5 + 0.9 * -0.4)) ** 2 / 2)


def test_the_model_is_asked_once_for_each_caption_until_its_budget_is_spent(make_args, monkeypatch):
    conversations = []

    class Backend:
        def chat(self, messages, max_tokens):
            conversations.append(messages)
            return "- Chop tree\n- eat cow", "stop"

    monkeypatch.setattr(LanguageModel, "backend", Backend())
    monkeypatch.setattr(LanguageModel, "version", "paper agent test")
    settings = SMALL | dict(goals_file=None, total_timesteps=160, learning_starts=1000)
    assert "raise --llm-budget" in get_exit_message(args := make_args(script=paper, llm_budget=3, **settings))
    assert len(conversations) == 3
    summary = resume_run(paper, args.run_dir, "--llm-budget", 1000)

    questions = [messages[-1]["content"] for messages in conversations]
    assert len(set(questions)) == len(questions) == summary["llm_queries"]
    assert all(text.startswith("You see ") and text.endswith(". What do you do next?") for text in questions)
    assert not any("hungry" in text or "thirsty" in text for text in questions)
    assert [messages["content"].count("- ") for messages in conversations[0][2::2]] == [3, 4]
    assert set(summary["goals"]) == {"chop tree", "eat cow"}


def test_a_run_resumes_and_is_reported_watched_and_used_as_a_guide(make_args, tmp_path, capsys):
    summary = assert_resume_changes_nothing(make_args, 70, 100, paper, **SMALL)
    source = summary["args"]["run_dir"]
    assert summary["llm_queries"] == 0 and read_checkpoint(tmp_path / "pieces")["llm"]["query_count"] == 0

    report.main(report.Args((tmp_path / "whole",), tmp_path / "report"))
    assert "| ellm\\_paper\\_dqn | suggested |" in capsys.readouterr().out
    agent = load_agent(source)
    assert "chop grass" in agent.goals and agent.step() in agent.q_values

    flags = ["--checkpoint", source, "--task", "game", "--total-timesteps", 8, "--num-envs", 2, "--eval-episodes", 1]
    flags += ["--buffer-size", 100, "--cache-dir", summary["args"]["cache_dir"]]
    assert run_script(finetune, *flags, "--run-dir", tmp_path / "guided")["args"]["obs"] == "pixels"
    with pytest.raises(SystemExit, match="--mode direct needs"):
        run_script(finetune, *flags, "--run-dir", tmp_path / "direct", "--mode", "direct")


@pytest.mark.parametrize(
    ("changes", "text", "cause"),
    [
        (dict(goals="oracle"), "{}", "--goals-file needs --goals llm"),
        (dict(llm="other"), "{}", "--llm has no effect"),
        ({}, "{}", "no usable goal"),
        ({}, '{"You see dragon.": {"sleep": 1}}', "no caption says"),
        (dict(buffer_size=24), '{"You see tree.": {"chop tree": 1}}', "--buffer-size must exceed 24"),
    ],
)
def test_bad_input_is_refused(make_args, goals_file, changes, text, cause):
    goals_file.write_text(text)
    assert cause in get_exit_message(make_args(script=paper, **changes))
