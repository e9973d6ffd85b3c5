"""Downstream tasks, and the three ways to use a pretrained agent."""

import json
from pathlib import Path

import numpy as np
import psutil
import pytest
import rnd_dqn
import torch
from conftest import (
    format_command_line,
    get_exit_message,
    read_outcome,
    read_replay,
    resume_run,
    set_faced_cell,
    step_by_name,
)

import ellm_dqn_crafter
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_envs.crafter import state as crafter_state
from ellm_envs.housekeep.physics import DOWN, GRAB, LEFT
from ellm_utils.agent import load_agent
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.run import parse_args

TABLE = ["chop tree", "place crafting table"]


def make_task(task, **settings):
    envs = finetune.make_envs(finetune.Args(task=task, **settings), 1)
    envs.reset(seed=0)
    return envs


def perform(envs, *names):
    """Do each action, first putting what it needs before the player. Return what each step returns."""
    game, steps = envs.games[0], []
    player = game["objects"][crafter_state.PLAYER]
    for name in names:
        verb, _, noun = name.partition(" ")
        if verb == "turn":
            player["facing_x"], player["facing_y"] = json.loads(noun)
            continue
        if verb == "step":
            crafter_state.move_object(game, player, *np.add(json.loads(noun), (player["x"], player["y"])).tolist())
            continue
        if verb != "make" or noun == "crafting table":
            set_faced_cell(game, noun if verb in ("chop", "mine") else "grass", crafter_state.COW * (noun == "cow"))
        if noun == "crafting table":  # and another, which stays within reach
            crafter_state.set_material(game, int(player["x"]) + 1, int(player["y"]) + 1, crafter_state.TABLE)
        for _ in range(100 if noun == "grass" else 1):  # grass yields one time in ten
            step = step_by_name(envs, name)
            if took_effect := step[4]["final_info"]["action"]["took_effect"][0]:
                break
        assert took_effect or name == "mine stone", name
        steps.append(step)
    return steps


PICKAXE = [*TABLE, "chop tree", "make wood pickaxe", "mine stone"]
TWO_PLANTS = ["chop grass", "chop grass", "place plant"]


@pytest.mark.parametrize(
    ("task", "success", "near_miss"),
    [
        ("place-table", ["chop tree", "make crafting table"], ["chop tree", "chop grass", "place plant"]),
        ("attack-cow", ["eat cow"], ["chop tree"]),
        ("make-wood-sword", ["chop tree", *TABLE, "make wood sword"], ["chop tree", *TABLE, "make wood pickaxe"]),
        (
            "mine-stone",
            [*TABLE, "chop tree", "make wood pickaxe", "mine stone"],
            [*TABLE, "chop tree", "make wood sword", "mine stone"],
        ),
        ("make-stone-pickaxe", [*PICKAXE, "chop tree", "make stone pickaxe"], [*PICKAXE, "chop tree"]),
        ("mine-iron", [*PICKAXE, "chop tree", "make stone pickaxe", "mine iron"], [*PICKAXE, "mine stone"]),
        ("deforestation", ["chop tree"] * 5, ["chop tree"] * 4),
        ("plant-row", [*TWO_PLANTS, "step [-1, 0]", "place plant"], [*TWO_PLANTS, "turn [1, 0]", "place plant"]),
        ("gardening", ["chop grass", "chop tree", "place plant"], ["chop tree", "chop grass", "place plant"]),
    ],
)
def test_only_finishing_a_task_is_rewarded(task, success, near_miss):
    for actions, expected in ((success, 1), (near_miss, 0)):
        *earlier, (_, reward, terminated, _, info) = perform(make_task(task), *actions)
        assert not any(step[1][0] for step in earlier)
        assert reward[0] == terminated[0] == info["final_info"]["truth"]["success_rate"][0] == expected
        assert (info["step"][0] == 0) == expected


def test_the_game_pays_each_achievement_once():
    steps = perform(make_task("game"), "chop tree", *TABLE)
    assert [step[1][0] for step in steps] == [1, 0, 1]
    assert "chop tree" not in steps[-1][4]["task_goals"][0] and "drink water" in steps[-1][4]["task_goals"][0]


def test_rearranging_pays_the_true_reward(home_file):
    for middle, expected_return, expected_success in (([LEFT] * 9, 5, 1), ([DOWN], 2.25, 0)):
        envs = make_task("rearrange", scene=str(home_file))
        steps = [envs.step([action]) for action in (GRAB, *middle, GRAB)]
        assert sum(step[1][0] for step in steps) == expected_return
        assert steps[-1][4]["final_info"]["truth"]["success_rate"][0] == expected_success


def test_the_subgoal_advances_and_restarts():
    steps = perform(make_task("make-wood-sword"), "chop tree", *TABLE, "make wood sword")
    expected = ["place crafting table", "place crafting table", "make wood sword", "chop tree"]
    assert [step[4]["subgoals"][0] for step in steps] == [{goal: 1} for goal in expected]


@pytest.fixture
def pretrain(make_args):
    def pretrain(script=ellm_dqn_crafter, **changes):
        args = make_args("pretrained", script=script, total_timesteps=200, eval_episodes=1, **changes)
        script.main(args)
        return args.run_dir

    return pretrain


@pytest.fixture
def parse(make_args):
    """Settings through the command line, where the checkpoint sets the defaults."""
    small = dict(script=finetune, hidden_size=256, task="game", total_timesteps=400, eval_frequency=200)

    def parse(*name, **changes):
        return parse_args(
            finetune.Args, finetune.get_defaults, format_command_line(make_args(*name, **small | changes))
        )

    return parse


def test_a_directly_tuned_agent_gets_the_inputs_of_pretraining(pretrain, parse, home_file, goals_file, tmp_path):
    goals_file.write_text('{"You see grass.": {"chop tree": 1}}')
    housekeep = dict(goals="oracle", goals_file=None, scene=str(home_file))
    for script, settings, task in ((ellm_dqn_crafter, {}, "place-table"), (ellm_dqn_housekeep, housekeep, "rearrange")):
        source = Path(pretrain(script, **settings)).rename(tmp_path / script.__name__)
        finetune.main(args := parse(task, checkpoint=str(source), task=task, mode="direct", total_timesteps=4))
        before, after = load_agent(source), load_agent(args.run_dir)
        assert before.goals == after.goals != [] and before.q_values == pytest.approx(after.q_values, abs=1e-5)


def test_scratch_encodes_subgoals_as_the_housekeep_script_encodes_goals(make_args, parse, home_file):
    settings = dict(scene=str(home_file), total_timesteps=4, eval_episodes=1)
    runs = [make_args("ellm", script=ellm_dqn_housekeep, goals="oracle", goals_file=None, **settings)]
    runs.append(parse(task="rearrange", mode="scratch", **settings))
    ellm_dqn_housekeep.main(runs[0])
    finetune.main(runs[1])
    first, second = (read_replay(args.run_dir) for args in runs)
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1]) and first[1][:, 48:96].any()


def test_the_guide_stays_frozen_and_a_resumed_run_needs_no_other_file(pretrain, parse, monkeypatch):
    source = pretrain(obs="pixels", actions="stock")
    whole = parse("whole", checkpoint=source)
    pieces = parse("pieces", checkpoint=f"{source}/checkpoint.pt", total_timesteps=200)
    assert (whole.obs, whole.actions, whole.hidden_size) == ("pixels", "stock", 256)
    assert [step for step, _ in finetune.main(whole)["evaluations"]] == [200, 400]
    guide, expected = read_checkpoint(whole.run_dir)["guide"], read_checkpoint(source)["target_network"]
    assert all(torch.equal(tensor, expected[name]) for name, tensor in guide["target_network"].items())
    finetune.main(pieces)
    Path(source, "checkpoint.pt").unlink()

    mapped, compute_schedules = set(), finetune.compute_schedules

    def record_mapped_files(*arguments):
        if not mapped:
            mapped.update(region.path for region in psutil.Process().memory_maps())
        return compute_schedules(*arguments)

    monkeypatch.setattr(finetune, "compute_schedules", record_mapped_files)
    resume_run(finetune, pieces.run_dir, "--total-timesteps", 400)
    assert mapped and not [path for path in mapped if pieces.run_dir in path]
    assert read_outcome(pieces.run_dir) == read_outcome(whole.run_dir)


@pytest.mark.parametrize(("mode", "expected"), [("guided", 0.5), ("scratch", 0)])
def test_the_guide_supplies_half_of_the_exploratory_actions(pretrain, parse, mode, expected):
    checkpoint = torch.load(path := Path(pretrain(), "checkpoint.pt"), weights_only=True)
    checkpoint["target_network"]["head.bias"][1 + 77] = 100
    torch.save(checkpoint, path)
    finetune.main(args := parse(checkpoint=str(path), mode=mode, roam_e=0.0, total_timesteps=600))
    actions = read_replay(args.run_dir)[2]
    assert (actions == 77).float().mean() == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize("script", [ellm_dqn_housekeep, rnd_dqn])
def test_a_housekeep_guide_acts_on_its_own_goals_and_never_sees_the_oracles(
    pretrain, parse, home_file, goals_file, script
):
    # The model's answer for the mug is wrong, so it has no goal where the oracle has one.
    goals_file.write_text('{"mug": {"kitchen table": 1}, "hat": {"kitchen table": 1}}')
    hat = '{ name = "hat", on = "kitchen shelf", belongs = ["kitchen table"] }'
    home_file.write_text(home_file.read_text().replace("objects = [", f"objects = [{hat}, "))
    source = pretrain(script, scene=str(home_file), **dict(env="housekeep") if script is rnd_dqn else {})
    args, agent = parse(checkpoint=source, task="rearrange", num_envs=1), load_agent(source)
    envs = finetune.make_envs(args, 1)
    envs.reset()
    learner = finetune.Agent(args, envs, {})
    guide = finetune.load_pretrained_policy(read_checkpoint(source), None, learner)
    obs, info = envs.reset()
    assert learner(obs, info).goals == [("pick up mug",)] and agent.goals == []
    for action in (LEFT, DOWN, GRAB, LEFT):
        q_values = guide(obs, {key: info[key] for key in info if key != "truth"}).q_values[0]
        assert q_values.tolist() == pytest.approx(list(agent.q_values.values()), abs=1e-6)
        obs, *_, info = envs.step([action])
        agent.step(envs.action_names[action])


def test_a_housekeep_guides_memory_is_resumed(pretrain, parse, home_file, goals_file):
    goals_file.write_text('{"mug": {"kitchen shelf": 1}}')
    settings = dict(checkpoint=pretrain(ellm_dqn_housekeep, scene=str(home_file)), task="rearrange", eval_episodes=1)
    finetune.main(whole := parse("whole", **settings))
    finetune.main(pieces := parse("pieces", total_timesteps=200, **settings))
    resume_run(finetune, pieces.run_dir, "--total-timesteps", 400)
    assert read_outcome(pieces.run_dir) == read_outcome(whole.run_dir)
    first, second = (
        read_checkpoint(args.run_dir)["guide_policy"]["memory"]["visit_counts"] for args in (whole, pieces)
    )
    assert first.any() and torch.equal(first, second)


@pytest.mark.parametrize(
    ("layers", "trained"),
    [("all", "encoder.cell body.0 body.1 body.3 body.4 head"), ("heads", "body.3 body.4 head"), ("last", "head")],
)
def test_direct_training_changes_only_the_chosen_layers(pretrain, parse, layers, trained):
    finetune.main(args := parse(checkpoint=pretrain(), mode="direct", layers=layers, total_timesteps=200))
    before, after = read_checkpoint(args.checkpoint)["target_network"], read_checkpoint(args.run_dir)["q_network"]
    changed = {name.rpartition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == set(trained.split()) and args.learning_rate == 2e-4
    assert all(torch.allclose(before[name], after[name], atol=1e-2) for name in before)


@pytest.mark.parametrize(("mode", "waits"), [("guided", True), ("scratch", False)])
def test_only_a_guided_agent_waits_for_the_first_reward(pretrain, parse, mode, waits):
    finetune.main(args := parse(checkpoint=pretrain(), mode=mode, task="mine-stone", eval_frequency=10**6))
    assert (not read_checkpoint(args.run_dir)["optimizer"]["state"]) == waits


def test_an_ellm_guide_in_crafter_is_shown_the_subgoal(pretrain, parse):
    args = parse(checkpoint=pretrain(), task="attack-cow", num_envs=1)
    envs = finetune.make_envs(args, 1)
    obs, info = envs.reset(seed=0)
    guide = finetune.load_pretrained_policy(read_checkpoint(args.checkpoint), None, finetune.Agent(args, envs, {}))
    assert guide(obs, info).goals[0] == {"attack cow": 1}


def test_in_the_game_an_ellm_agent_keeps_its_own_goals_in_every_episode(pretrain, parse, goals_file):
    goals_file.write_text('{"You see grass.": {"chop grass": 1}, "You face tree.": {"chop tree": 1}}')
    source = pretrain(repeats=0)
    args = parse(checkpoint=source, mode="direct", num_envs=1)
    envs = finetune.make_envs(args, 1)
    envs.reset(seed=0)
    learner = finetune.Agent(args, envs, read_checkpoint(source))
    for _ in range(2):
        envs.reset(seed=0)
        set_faced_cell(envs.games[0], "tree")
        assert "chop tree" in learner(*envs.get_observation()).goals[0]
        obs, *_, info = step_by_name(envs, "chop tree")
        set_faced_cell(envs.games[0], "tree")
        assert learner(*envs.get_observation()).goals == [{"chop grass": 1}]


def test_half_of_a_batch_is_drawn_from_the_steps_before_a_single_reward():
    """The buffer has wrapped around, and its one reward is in environment 2."""
    args = finetune.Args(num_envs=4, buffer_size=8000, batch_size=1000, n_step=1)
    buffer = finetune.ReplayBuffer(args, np.zeros((4, 2), int), 1)
    for iteration in range(3000):
        rewards = np.array([0, 0, iteration == 2500, 0]) - 0.005
        buffer.add([[iteration, index] for index in range(4)], 0, 0, rewards, False, False)
    iterations, indices = buffer.sample().inputs.obs[:500].T
    assert set(indices) == {2} and iterations.max() == 2500
    assert np.mean(2500 - iterations) == pytest.approx(finetune.MEAN_LAG, abs=5)


def test_bad_input_is_refused(pretrain, make_args):
    source = pretrain()
    for changes, cause in [
        (dict(task="fly"), "the tasks are place-table, attack-cow"),
        (dict(checkpoint=None), "needs a --checkpoint"),
        (dict(checkpoint="nowhere"), "there is no nowhere"),
        (dict(checkpoint=f"{source}/config.json"), "is damaged, or is not a checkpoint"),
        (dict(task="rearrange"), "trained on crafter, not on housekeep"),
        (dict(obs="pixels"), "trained with --obs symbolic"),
        (dict(layers="last"), "--mode direct"),
    ]:
        assert cause in get_exit_message(make_args(**dict(script=finetune, checkpoint=source) | changes))
