"""Edit, run, compare: copies of a script that are changed as a researcher would, and how their runs are told apart."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import report
import rnd_dqn
import sweep
import torch
import tyro
from conftest import ROOM, ROOT, format_command_line, get_exit_message, resume_run, run_script

import ellm_dqn_crafter as ellm
import ellm_dqn_housekeep
import finetune_guided as finetune
from ellm_utils import identity
from ellm_utils import run as run_module
from ellm_utils.agent import import_script, load_agent
from ellm_utils.checkpoint import read_checkpoint

NEGATED_REWARD = ("rewards - idle_costs", "-rewards - idle_costs")
NIGHT_FACT = ("    return facts\n", '    facts["It is night."] = info["daylight"] < 0.9\n    return facts\n')


@pytest.fixture
def edit_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def edit(*replacements, name="my_ellm"):
        text = Path(ellm.__file__).read_text("utf-8")
        for old, new in replacements:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (tmp_path / f"{name}.py").write_text(text, "utf-8")
        return import_script(tmp_path / f"{name}.py")

    return edit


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


def test_a_new_flag_has_no_range_unless_it_declares_one(edit_script, train):
    script = edit_script(
        ("    # Controls\n", "    death_reward: float = 0.0\n\n    # Controls\n"),
        ("rewards - idle_costs", "rewards - idle_costs + args.death_reward * terminations"),
    )
    train("zero", script)
    directory = train("negative", script, death_reward=-7.0, total_timesteps=1200)
    assert read_checkpoint(directory)["replay_buffer"]["filled_columns"][3].min() < -6


def test_the_reward_can_be_weighted_by_the_models_score(edit_script, make_args):
    script = edit_script(
        ("self.match_goals(tuple(env_goals))", "self.weight_goals(env_goals)"),
        (
            "    def weight_by_rarity",
            "    def weight_goals(self, goals):\n"
            "        weighted = [score * self.match_goal(goal) for goal, score in goals.items()]\n"
            "        return np.max([self.match_goals(()), *weighted], axis=0)\n\n"
            "    def weight_by_rarity",
        ),
    )
    script.main(args := make_args(script=script, rarity=0, idle_cost=0, repeats=0, buffer_size=1200))
    assert 0.5 in read_checkpoint(args.run_dir)["replay_buffer"]["filled_columns"][3]  # chop grass scores 0.5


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


def test_a_script_runs_when_it_is_copied_alone(make_args, tmp_path):
    shutil.copy(ellm.__file__, tmp_path / "alone.py")
    words = format_command_line(make_args(total_timesteps=8, eval_episodes=1))
    subprocess.run([sys.executable, "alone.py", *words], cwd=tmp_path, check=True, capture_output=True)
    assert json.loads((tmp_path / "run/summary.json").read_text())["script_file"] == "alone.py"


def test_runs_of_other_code_get_their_own_row(edit_script, train, list_rows):
    train("a", seed=1)
    train("b", edit_script(NEGATED_REWARD), seed=2)
    train(
        "c", edit_script(("# Update\n", "# Another comment\n\n\n"), ("Only the oracle", "Just it"), name="tidy"), seed=3
    )
    rows = list_rows()
    assert list(rows.values()) == [[1, 3], [2]]
    assert [label.partition("=")[0] for label in rows] == ["ellm_dqn_crafter code", "my_ellm code"]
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


def test_an_untrained_guide_is_refused(make_args, monkeypatch):
    monkeypatch.setattr(ellm, "compute_schedules", lambda *_: sys.exit("killed"))
    with pytest.raises(SystemExit):
        ellm.main(make_args("killed"))
    message = get_exit_message(make_args(script=finetune, checkpoint=make_args("killed").run_dir))
    assert "untrained" in message and "step 0" in message


def test_settings_stay_with_their_result(train, list_rows, tmp_path, monkeypatch):
    directory = train("a")

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(ellm, "evaluate_policy", interrupt)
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
    flags = f"--num-envs 4 --buffer-size 100 --learning-starts 8 --eval-episodes 1 --cache-dir {cache_dir}"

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


def test_a_result_survives_an_unfinished_extension(run_sweep, list_rows, tmp_path, monkeypatch, capsys):
    arms, directory = {"a": "baselines/rnd_dqn.py"}, tmp_path / "s/a/seed1"
    assert run_sweep(80, **arms) == (0, "")
    before = (directory / "summary.json").read_text()
    monkeypatch.setattr(run_module.Run, "stop_requested", property(lambda run: run.global_step >= 200))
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


@pytest.mark.parametrize(("module", "counts"), [("tasks", True), ("crafter_rules", True), ("housekeep_env", False)])
def test_the_code_hash_covers_the_modules_that_shape_a_run(tmp_path, monkeypatch, module, counts):
    monkeypatch.setattr(identity, "SIMULATOR_DIRECTORY", tmp_path)
    hashes = set()
    for value in (1, 2):
        (tmp_path / f"{module}.py").write_text(f"REWARD = {value}")
        hashes.add(identity.hash_code(ROOT / "finetune_guided.py", "crafter"))
    assert (len(hashes) == 2) == counts
