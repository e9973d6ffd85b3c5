"""Edit, run, compare: copies of a script that are changed as a researcher would, and how their runs are told apart."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import enjoy
import goal_quality
import numpy as np
import pytest
import report
import rnd_dqn
import sweep
import torch
import tyro
from conftest import (
    ROOM,
    ROOT,
    assert_resume_changes_nothing,
    build_agent,
    format_command_line,
    get_exit_message,
    limit_episodes,
    read_replay,
    resume_run,
    run_script,
    set_faced_cell,
    set_up_state,
    step_by_name,
)

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_utils import identity
from ellm_utils import run as run_module
from ellm_utils.agent import load_agent
from ellm_utils.cache import load_sentence_model
from ellm_utils.checkpoint import read_checkpoint

NEGATED_REWARD = ("rewards - idle_costs", "-rewards - idle_costs")
NIGHT_FACT = ("    return facts\n", '    facts["It is night."] = info["daylight"] < 0.9\n    return facts\n')


@pytest.fixture
def train(make_args, tmp_path):
    """A short run through the command line, in runs/NAME."""

    def train(name, script=ellm, **changes):
        args = make_args(f"runs/{name}", script=script, **dict(total_timesteps=200, eval_episodes=1) | changes)
        run_script(script, *format_command_line(args))
        return Path(args.run_dir or "runs")

    return train


@pytest.fixture
def list_rows(tmp_path):
    """The report's rows, as each label's seeds."""

    def list_rows(*words, source="runs"):
        report.main(tyro.cli(report.Args, args=[str(tmp_path / source), "--out", str(tmp_path / "report"), *words]))
        rows = [line.split(" | ") for line in (tmp_path / "report/report.md").read_text().splitlines()]
        return {
            row[0][2:].replace("\\", ""): [int(cell.partition(":")[0]) for cell in row[5].split(", ")]
            for row in rows
            if len(row) == 6 and row[2].isdigit()
        }

    return list_rows


@pytest.mark.full_episodes
def test_a_new_flag_has_no_range_unless_it_declares_one(edit_script, train):
    script = edit_script(
        ("    # Controls\n", "    death_reward: float = 0.0\n\n    # Controls\n"),
        ("rewards - idle_costs", "rewards - idle_costs + args.death_reward * terminations"),
    )
    train("zero", script)
    directory = train("negative", script, death_reward=-7.0, total_timesteps=1200)
    assert read_replay(directory)[3].min() < -6


def test_the_reward_can_be_weighted_by_the_models_score(edit_script, make_args):
    script = edit_script(
        ("{goal: weight for goal in env_goals", "{goal: weight * env_goals[goal] for goal in env_goals")
    )
    script.main(args := make_args(script=script, rarity=0, idle_cost=0, repeats=0, goal_e=1.0))
    assert 0.5 in read_replay(args.run_dir)[3]  # chop grass scores 0.5


# Each of these edits has at most 15 lines, in one place. Added at the end of a copy, it replaces a definition.
HURT_CAPTION = """
caption_actions = caption_transitions


def caption_transitions(info):
    captions = caption_actions(info)
    for index in np.flatnonzero(info["health_change"] < 0):
        captions[index] = "get hurt"
    return captions
"""
ITEM_COUNTS = """
get_plain_facts = get_facts


def get_facts(info, subjects):
    facts = get_plain_facts(info, subjects)
    for name, counts in zip(subjects["carried"], info["counts"].T):
        for count in range(1, 10):
            facts[f"You have {count} {name}."] = counts == count
    return facts
"""
NATURE_CNN = """
class PixelEncoder(nn.Module):
    def __init__(self, args, envs):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(3, 32, 8, stride=4), nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2), nn.ReLU(),
            nn.Conv2d(64, 64, 3), nn.ReLU(),
            nn.Flatten(),
        )

    def forward(self, frames):
        return self.cnn(frames.permute(0, 3, 1, 2) / 255)
"""
FREE_TEXT_CAPTION = """
caption_actions = caption_transitions


def caption_transitions(info):
    return ["collected wood from a tree" if caption == "chop tree" else caption for caption in caption_actions(info)]
"""


@pytest.mark.full_episodes
def test_a_caption_for_being_hurt(edit_script, make_args, goals_file, capsys):
    goals_file.write_text('{"You see grass.": {"get hurt": 1}}')
    script = edit_script(definitions=HURT_CAPTION)
    summary = script.main(make_args(script=script, total_timesteps=1000))
    assert summary["goals"]["get hurt"]["rewarded"] > 0 and "No caption matches" not in capsys.readouterr().out


def test_item_counts_in_the_caption(edit_script, make_args, goals_file):
    goals_file.write_text('{"You see tree.": {"chop tree": 1}, "You have 2 wood.": {"place crafting table": 1}}')
    script = edit_script(definitions=ITEM_COUNTS)
    script.main(args := make_args(script=script, total_timesteps=200))
    agent = load_agent(args.run_dir, cache_dir=args.cache_dir)
    for count in (1, 2):
        set_faced_cell(agent.envs.games[0], "tree")
        agent.step("chop tree")
        assert f"You have {count} wood." in agent.caption and ("place crafting table" in agent.goals) == (count == 2)


def test_a_nature_cnn_trains_and_is_fine_tuned(edit_script, train):
    script = edit_script(definitions=NATURE_CNN)
    directory = train("cnn", script, obs="pixels")
    tuned = train("tuned", finetune, checkpoint=str(directory), mode="direct", task="game", layers="heads")
    before, after = read_checkpoint(directory)["target_network"], read_checkpoint(tuned)["q_network"]
    assert read_replay(directory)[0].shape[1:] == (64, 64, 3)
    assert [before[name].equal(after[name]) for name in ("encoder.cnn.0.weight", "head.weight")] == [True, False]


def test_a_caption_in_other_words_is_rewarded_if_it_matches(edit_script, make_args, goals_file):
    goals_file.write_text('{"You see tree.": {"chop tree": 1}}')
    script = edit_script(definitions=FREE_TEXT_CAPTION)
    cosine = build_agent(make_args()).matcher.encoder.compute_cosine("chop tree", "collected wood from a tree")
    rewards = []
    for threshold in (cosine, cosine + 0.01):
        agent = build_agent(make_args(script=script, threshold=threshold))
        set_up_state(agent.envs, "tree")
        captions = script.caption_transitions(step_by_name(agent.envs, "chop tree")[4])
        rewards += [*agent.goal_reward.compute_rewards(agent.goal_reward.filter_goals([{"chop tree": 1}]), captions)]
    assert rewards == [cosine, 0]


@pytest.mark.full_episodes
def test_rewording_a_phrase_leaves_its_goal_with_the_right_caption(edit_script, make_args, goals_file):
    goals_file.write_text('{"You see tree.": {"chop tree": 1}}')
    rewording = 'PHRASES = tuple(phrase.replace("chop tree", "fell timber") for phrase in PHRASES)\nCaption = tuple'
    script = edit_script(("Caption = tuple", rewording))
    script.main(args := make_args(script=script, total_timesteps=1000))
    episodes = map(json.loads, Path(args.run_dir, "episodes.jsonl").read_text().splitlines())
    assert any(episode["achievement_collect_wood"] and episode["goal_reward"] for episode in episodes)


def test_a_renamed_copy_with_another_network_and_a_deleted_flag_goes_through_every_tool(
    edit_script, cache_dir, goals_file, monkeypatch
):
    """The sweep starts the copy as a process. The tools parse their command lines in this one, to save imports."""
    rules_flag = next(line for line in Path(ellm.__file__).read_text("utf-8").splitlines(True) if "    rules:" in line)
    edits = ("QNetwork", "TanhNetwork"), ("nn.ReLU()", "nn.Tanh()"), (rules_flag, ""), ("args.rules", '"paper"')
    script = edit_script(*edits, NIGHT_FACT, name="icm_dqn")
    limit_episodes(monkeypatch, 10)
    Path("broken.py").write_text("icm_dqn ellm_dqn_crafter (")
    goals_file.write_text('{"It is night.": {"sleep": 1}, "You see tree.": {"chop tree": 1}}')
    flags = "--num-envs 4 --buffer-size 400 --learning-starts 40 --train-frequency 20 --eval-episodes 1"
    flags += f" --cache-dir {cache_dir}"
    Path("studies.toml").write_text(
        f"[s]\nseeds = [1]\nsteps = 100\narms.a = 'icm_dqn.py --goals-file {goals_file} {flags}'"
    )

    def run_tool(tool, command_line):
        tool.main(tyro.cli(tool.Args, args=command_line.split()))

    with pytest.raises(SystemExit, match="^0$"):
        run_tool(sweep, "s --file studies.toml")
    run = "runs/s/a/seed1"
    resume_run(script, run, "--total-timesteps", 200)
    run_tool(report, "runs")
    assert "| a | 200 | 1 |" in Path("report/report.md").read_text()
    run_tool(enjoy, f"{run} --export agent.pt")
    run_tool(enjoy, "agent.pt --eval-episodes 1")
    assert Path("video.mp4").exists() and "sleep" in load_agent("agent.pt").goals
    run_tool(goal_quality, f"--run {run} --goals-file {goals_file} --count 5 --cache-dir {cache_dir}")
    run_tool(goal_quality, f"--script icm_dqn.py --goals-file {goals_file} --count 5 --cache-dir {cache_dir}")

    layer_types = set()
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: layer_types.add(type(module).__name__)
    )
    with hook:
        for mode in ("direct", "guided"):
            layer_types.clear()
            run_script(
                finetune, *f"--checkpoint agent.pt --mode {mode} --total-timesteps 8 --run-dir {mode} {flags}".split()
            )
            assert {"TanhNetwork", "Tanh"} <= layer_types and ("ReLU" in layer_types) == (mode == "guided")


def test_no_tool_substitutes_other_code_or_runs_the_run_directorys_script(edit_script, train, make_args, monkeypatch):
    directory = train("tanh", edit_script(("nn.ReLU()", "nn.Tanh()"), name="ellm_dqn_crafter"))
    (saved_script,) = directory.glob("script_*.py")
    Path("ellm_dqn_crafter.py").rename(directory / "trusted.py")
    for working_directory in (Path.cwd(), directory):
        monkeypatch.chdir(working_directory)
        with pytest.raises(SystemExit, match=f"--script.*{saved_script.name}"):
            load_agent(directory)
    assert "--script" in get_exit_message(make_args(script=finetune, checkpoint=str(directory)))
    assert "Tanh" in repr(load_agent(directory, script=saved_script).policy.target_network)
    args = dataclasses.replace(
        make_args(script=finetune, checkpoint=str(directory), total_timesteps=4), script=str(saved_script)
    )
    assert finetune.main(args)["steps"] == 4


def test_one_of_our_scripts_does_not_resume_a_copys_run(edit_script, train):
    directory = train("tanh", edit_script(("nn.ReLU()", "nn.Tanh()")))
    assert "run my_ellm.py" in get_exit_message(ellm.Args(resume=True, run_dir=str(directory)))


def test_a_new_attribute_is_saved_or_refused(edit_script, make_args):
    first_line = "        self.rates = agent.achievement_rates\n"
    counting = (
        "        rewards = np.zeros(len(goals))\n",
        "        self.calls += 1\n        rewards = np.ones(len(goals)) / self.calls\n",
    )
    script = edit_script((first_line, first_line + "        self.calls = np.zeros(1)\n"), counting)
    assert_resume_changes_nothing(make_args, 160, 320, script)
    script = edit_script((first_line, first_line + "        self.history = iter([])\n"))
    assert "cannot save `history`" in get_exit_message(make_args(script=script))


def test_an_overwritten_local_encoder_is_told_apart(train, list_rows, tmp_path):
    encoder = tmp_path / "encoder"
    model = load_sentence_model(ellm.Args.encoder)
    model.save(str(encoder))
    directory = train("a", seed=1, encoder=str(encoder), total_timesteps=4)
    with (encoder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(np.float32(0.125).tobytes())
    with pytest.raises(SystemExit, match="--encoder was"):
        resume_run(ellm, directory)
    train("b", seed=2, encoder=str(encoder), total_timesteps=4)
    assert list(list_rows().values()) == [[1], [2]]


def test_a_new_fact_can_have_goals(edit_script, train, goals_file):
    goals_file.write_text('{"it is night": {"sleep": 1}}')
    agent = load_agent(train("night", edit_script(NIGHT_FACT)))  # it finds the edited copy by its hash
    assert agent.caption.endswith("It is night.") and agent.goals == ["sleep"]


def test_a_caption_may_hold_any_sentence(edit_script, train):
    old = "    return [tuple(itertools.compress(facts, mask)) for"
    new = """    return [(*itertools.compress(facts, mask), f"It is hour {info['step'][0] // 20}.") for"""
    assert load_agent(train("hours", edit_script((old, new)))).caption.endswith("It is hour 0.")


def test_old_weights_keep_their_inputs_under_a_new_fact(edit_script, train, capsys):
    directory = train("run")
    before = read_checkpoint(directory)["caption_encoder"]["projection"].clone()
    summary = resume_run(edit_script(NIGHT_FACT), directory, "--total-timesteps", 400)
    assert torch.equal(read_checkpoint(directory)["caption_encoder"]["projection"], before)
    assert capsys.readouterr().err.count("The code has changed since step 200") == 1
    assert {f"script_{code}.py" for code in summary["identity"]["code"]} == {p.name for p in directory.glob("*.py")}
    assert len(summary["identity"]["code"]) == 2


def test_runs_of_other_code_get_their_own_row(edit_script, train, list_rows):
    train("a", seed=1)
    train("b", edit_script(NEGATED_REWARD), seed=2)
    train("c", edit_script(("# Update\n", "# Another comment\n\n\n"), ("Control", "Check"), name="tidy"), seed=3)
    rows = list_rows()
    assert list(rows.values()) == [[1, 3], [2]]
    assert [label.partition("=")[0] for label in rows] == ["ellm_dqn_crafter", "my_ellm"]
    assert list(list_rows("--ignore-code").values()) == [[1, 2, 3]]


def test_exp_name_names_the_row(train, list_rows):
    for seed, name in enumerate(["first", "first", "second"]):
        train(str(seed), seed=seed, exp_name=name)
    assert list_rows() == {"first": [0, 1], "second": [2]}


def test_goals_are_known_by_their_content_at_the_start(train, list_rows):
    edited = train("a", seed=1) / "goals.json"
    train("b", seed=2)
    edited.write_text('{"You see tree.": {"chop tree": 1}}')
    train("c", seed=3, goals_file=str(edited))
    assert list(list_rows().values()) == [[1, 2], [3]]


def test_a_home_is_known_by_its_content(train, list_rows, home_file, goals_file):
    goals_file.write_text('{"mug": {"kitchen shelf": 1}}')
    (train("a", ellm_dqn_housekeep, seed=1, scene=str(home_file)) / "goals.json").write_text("{}")
    train("b", ellm_dqn_housekeep, seed=2, scene=str(shutil.copy(home_file, home_file.with_name("copy.toml"))))
    home_file.write_text(ROOM.replace("start = [2, 2]", "start = [1, 2]"))
    train("c", ellm_dqn_housekeep, seed=3, scene=str(home_file))
    assert list(list_rows().values()) == [[1, 2], [3]]


def test_a_guide_is_known_by_its_identity(train, list_rows, tmp_path):
    guides = [train("x_3f2a/seed", seed=1), train("y_99c1/seed", seed=2), train("rnd/x_3f2a/seed", rnd_dqn, seed=3)]
    guides.append(train("longer", seed=4, total_timesteps=300))
    for seed, guide in enumerate(guides, 1):
        train(f"tuned/{seed}", finetune, seed=seed, checkpoint=str(guide))
    assert list(list_rows(source="runs/tuned").values()) == [[1, 2], [3], [4]]


@pytest.mark.parametrize("changes", [dict(total_timesteps=100), dict(num_envs=64, total_timesteps=192)])
def test_a_run_without_an_update_says_so_and_is_refused_as_a_guide(make_args, capsys, changes):
    assert not ellm.main(args := make_args("untrained", eval_episodes=1, **changes))["is_trained"]
    assert "Nothing was learned" in capsys.readouterr().err
    assert "untrained" in get_exit_message(make_args(script=finetune, checkpoint=args.run_dir))


def test_settings_stay_with_their_result(train, list_rows, tmp_path, monkeypatch):
    directory = train("a")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(ellm, "load_policy", interrupt)
    with pytest.raises(SystemExit, match="130"):
        resume_run(ellm, directory, "--eval-e", 1)
    list_rows()
    assert json.loads((tmp_path / "report/results.json").read_text())["runs"][0]["settings"]["eval_e"] == 0.01


def test_runs_that_differ_only_in_their_goals_file_or_code_are_distinct(edit_script, make_args, tmp_path, monkeypatch):
    monkeypatch.setattr(run_module.time, "strftime", lambda _: "20300101-000000")
    (other_goals := tmp_path / "other.json").write_text('{"You see tree.": {"chop tree": 1}}')
    variants = [(ellm, {}), (ellm, {"goals_file": str(other_goals)}), (edit_script(NEGATED_REWARD), {})]
    identities = {}
    for resume in (False, True):
        for index, (script, changes) in enumerate(variants):
            args = make_args(script=script, run_dir=None, total_timesteps=8, eval_episodes=1, resume=resume, **changes)
            assert identities.setdefault(index, (found := script.main(args)["identity"])) == found
    assert len(list(Path("runs").iterdir())) == 3


@pytest.fixture
def run_sweep(tmp_path, cache_dir, capsys):
    """Sweep one seed of these arms. Return the exit status and the error output."""
    flags = "--num-envs 4 --buffer-size 100 --train-frequency 20 --learning-starts 8 --eval-episodes 1"
    flags += f" --cache-dir {cache_dir}"

    def run_sweep(steps, *words, **arms):
        lines = "".join(f'{name} = "{command}"\n' for name, command in arms.items())
        (tmp_path / "studies.toml").write_text(f"[s]\nseeds = [1]\nsteps = 1\n[s.arms]\n{lines}")
        words = [
            "s",
            "--file",
            tmp_path / "studies.toml",
            "--out",
            tmp_path,
            "--steps",
            steps,
            f"--flags={flags}",
            *words,
        ]
        with pytest.raises(SystemExit) as exit_info:
            sweep.main(tyro.cli(sweep.Args, args=list(map(str, words))))
        return exit_info.value.code, capsys.readouterr().err

    return run_sweep


@pytest.mark.slow
def test_a_sweep_refuses_a_changed_guide_goals_file_or_script(run_sweep, goals_file, tmp_path):
    script = Path(shutil.copy(ellm.__file__, tmp_path / "mine.py"))
    pretrain = {"guide": f"{script} --goals-file {goals_file}"}
    transfer = {"tuned": "finetune_guided.py --checkpoint {out}/s/guide/seed1"}
    assert run_sweep(64, **pretrain) == run_sweep(64, **transfer) == (0, "")
    resume_run(ellm, tmp_path / "s/guide/seed1", "--total-timesteps", 128)
    assert "other content in its --checkpoint" in run_sweep(128, **transfer)[1]

    script.write_text(script.read_text("utf-8") + "# a comment\n", "utf-8")
    assert run_sweep(128, **pretrain) == (0, "")
    script.write_text(script.read_text("utf-8").replace(*NEGATED_REWARD), "utf-8")
    assert "other content in its code" in run_sweep(128, **pretrain)[1]
    assert run_sweep(128, "--ignore-code", **pretrain) == (0, "")
    goals_file.write_text('{"You see tree.": {"chop tree": 1}}')
    assert "other content in its --goals-file" in run_sweep(128, "--ignore-code", **pretrain)[1]


@pytest.mark.slow
def test_a_result_survives_an_unfinished_extension(run_sweep, list_rows, tmp_path, monkeypatch, capsys):
    arms, directory = {"a": "baselines/rnd_dqn.py"}, tmp_path / "s/a/seed1"
    assert run_sweep(80, **arms) == (0, "")
    before = (directory / "summary.json").read_text()
    monkeypatch.setattr(
        run_module.Run, "is_training", lambda run: run.global_step < 200 or run.stop_signal.request_stop(2, None)
    )
    with pytest.raises(SystemExit):
        resume_run(rnd_dqn, directory, "--total-timesteps", 6400)
    monkeypatch.undo()
    capsys.readouterr()
    assert run_sweep(80, **arms) == (0, "")
    with pytest.raises(SystemExit, match="trained beyond its summary"):
        resume_run(rnd_dqn, directory, "--total-timesteps", 80)
    assert (directory / "summary.json").read_text() == before and list_rows(source="s") == {"a": [1]}


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_a_sweeps_jobs_fit_the_allowed_cores():
    command = ["taskset", "-c", "0", sys.executable, "-c", "import sweep; print(sweep.Args.jobs)"]
    assert subprocess.check_output(command, cwd=ROOT / "tools", text=True) == "1\n"


@pytest.mark.parametrize(
    "path", ["ellm_utils/evaluation.py", "ellm_envs/adapter.py", "ellm_envs/crafter/rules.py", "work/my_network.py"]
)
def test_the_code_hash_covers_the_project_and_a_scripts_own_modules(tmp_path, monkeypatch, path):
    monkeypatch.setattr(identity, "PROJECT_DIRECTORY", tmp_path)
    script, module, hashes = tmp_path / "work/my_ellm.py", tmp_path / path, []
    for file in (script, module):
        file.parent.mkdir(parents=True, exist_ok=True)
    script.write_text("import my_network, ellm_envs.vector\nfrom ellm_utils.run import Run")
    for text in ("REWARD = 1", "REWARD = 1  # a comment", "REWARD = 2"):
        module.write_text(text)
        hashes.append(identity.hash_code(script))
    assert hashes[0] == hashes[1] != hashes[2]
