"""The sweep, on a stand-in script that only writes a run's files."""

import importlib
import json
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import psutil
import pytest
import rnd_dqn
import sweep
import tyro

from ellm_utils.cli import validate_args

STAND_IN = """
import json, pathlib, signal, sys, time
words = sys.argv[1:]
directory, steps = pathlib.Path(words[words.index("--run-dir") + 1]), int(words[words.index("--total-timesteps") + 1])
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
if "--break" in words:
    sys.exit("error: broken")
directory.mkdir(exist_ok=True)
config = {"args": {"total_timesteps": steps}, "reserved_bytes": 10**10 * ("--large" in words)}
(directory / "config.json").write_text(json.dumps(config))
(directory / "checkpoint.pt").touch()
with (directory / "calls").open("a") as calls:
    print(*words, file=calls)
if "--slow" in words and "--resume" not in words:
    time.sleep(100)
if "--large" in words:
    start_time = time.time()
    time.sleep(1)
    (directory / "interval").write_text(json.dumps([start_time, time.time()]))
(directory / "summary.json").write_text(json.dumps({"steps": steps}))
"""


@pytest.fixture
def study(tmp_path):
    """Write a file of studies from lines of arms, in which SCRIPT is the stand-in."""
    (script := tmp_path / "stand_in.py").write_text(STAND_IN)

    def write(lines, head="seeds = [1, 2]\nsteps = 10", **changes):
        (tmp_path / "studies.toml").write_text(f"[s]\n{head}\n[s.arms]\n{lines}".replace("SCRIPT", str(script)))
        return sweep.Args(
            **dict(studies=("s",), file=tmp_path / "studies.toml", out=tmp_path / "out", jobs=2) | changes
        )

    return write


def get_exit_status(args):
    with pytest.raises(SystemExit) as ended:
        sweep.main(args)
    return ended.value.code


def read_calls(args, run="a/seed1"):
    return (args.out / "s" / run / "calls").read_text().splitlines()


def test_finished_runs_are_skipped_and_a_failure_stops_no_other(study, capsys):
    args = study('bad = "SCRIPT --break"\na = "SCRIPT --x {each}"', "seeds = [1, 2]\nsteps = 10\neach = [7, 8]")
    assert "4 of the runs failed" in get_exit_status(args) and "bad-7/seed1: error: broken" in capsys.readouterr().err
    assert (
        get_exit_status(study('bad = "SCRIPT"\na = "SCRIPT --x {each}"', "seeds = [1, 2]\nsteps = 10\neach = [7, 8]"))
        == 0
    )
    assert [line.split()[:4] for line in read_calls(args, "a-8/seed2")] == [["--x", "8", "--seed", "2"]]


def test_more_steps_resume_and_other_flags_are_not_taken_for_finished(study, capsys):
    assert (
        get_exit_status(args := study('a = "SCRIPT --x 1"'))
        == get_exit_status(study('a = "SCRIPT --x 1"', steps=20))
        == 0
    )
    assert read_calls(args)[1].endswith("--total-timesteps 20 --resume")
    assert get_exit_status(study('a = "SCRIPT"')) and "started with --x" in capsys.readouterr().err
    assert get_exit_status(study('a = "SCRIPT --x 1 --break"')) and len(read_calls(args)) == 2
    assert get_exit_status(study('a = "SCRIPT --x 1"')) == 0 and len(read_calls(args)) == 2


def test_a_run_waits_for_its_pretraining_to_finish(study, capsys):
    arms = 'a = "SCRIPT"\nb = "SCRIPT --checkpoint {out}/s/a/seed{seed}"'
    assert get_exit_status(study(arms, arms=("b",))) and "needs the finished run" in capsys.readouterr().err
    assert get_exit_status(study(arms, arms=("a",))) == get_exit_status(study(arms)) == 0


def test_a_run_waits_for_a_table_of_goals_that_is_still_being_written(study, capsys):
    arms = 'a = "SCRIPT"\nb = "SCRIPT --goals-file {out}/s/a/seed1/goals.json"'
    sweep.read_studies(study(arms))["s"][0].record_inputs()
    assert get_exit_status(study(arms, arms=("b",))) and "needs the finished run" in capsys.readouterr().err
    assert get_exit_status(study(arms, arms=("a",))) == get_exit_status(study(arms)) == 0


def test_an_arms_flag_overrides_its_studys(study):
    (run,) = sweep.read_studies(study('a = "SCRIPT --gamma 0.99"', 'seeds = [1]\nsteps = 1\nflags = "--gamma 0.5"'))[
        "s"
    ]
    assert tyro.cli(rnd_dqn.Args, args=run.command[1:]).gamma == 0.99


def test_backslashes_are_kept_on_windows(study, monkeypatch):
    args = study('a = "SCRIPT"', flags=r'--cache-dir C:\Users\me\cache --data-dir "D:\my data"')
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        command = sweep.read_studies(args)["s"][0].command
    assert command[-3:] == [r"C:\Users\me\cache", "--data-dir", r"D:\my data"]


def test_runs_that_do_not_fit_in_memory_together_take_turns(study, monkeypatch):
    monkeypatch.setattr(sweep, "get_available_memory", lambda: 15 * 10**9)
    assert get_exit_status(args := study('a = "SCRIPT --large"')) == 0
    first, second = sorted(json.loads(path.read_text()) for path in args.out.rglob("interval"))
    assert first[1] <= second[0]


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def test_a_stopped_sweep_stops_its_runs_and_goes_on_later(study):
    args = study('a = "SCRIPT --slow"', seeds=(1,))
    process = subprocess.Popen(
        [sys.executable, sweep.__file__, "s", "--file", args.file, "--out", args.out, "--seeds", "1"]
    )
    wait_for(args.out / "s/a/seed1/calls")
    (child,) = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 130 and not child.is_running()
    assert get_exit_status(args) == 0 and read_calls(args)[1].endswith("--resume")


def test_a_requeued_job_resumes(study):
    (run,) = sweep.read_studies(args := study('a = "SCRIPT --slow"', seeds=(1,)))["s"]
    process = run.start()
    wait_for(run.directory / "calls")
    run.stop(process)
    assert not run.is_finished()
    run.checkpoint().function()
    assert run.is_finished() and read_calls(args)[1].endswith("--resume")


def test_a_job_of_the_command_line_loads_in_another_process(study, tmp_path):
    """Slurm's jobs are pickled from `__main__`, so they may refer to nothing that only it can supply."""
    args = study('a = "SCRIPT"', seeds=(1,))
    submit = """import runpy, sys, cloudpickle, submitit
def write_job(self, runs):
    sys.stdout.buffer.write(cloudpickle.dumps(runs[0]))
    sys.exit()
submitit.AutoExecutor = type("Executor", (), dict.fromkeys(["__init__", "update_parameters"], lambda *a, **k: None))
submitit.AutoExecutor.submit_array = write_job
runpy.run_path(sys.argv.pop(1), run_name="__main__")"""
    words = [sweep.__file__, "s", "--slurm", "--file", args.file, "--out", args.out]
    job = subprocess.check_output([sys.executable, "-c", submit, *words])
    subprocess.run([sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)()"], input=job, check=True)
    assert len(read_calls(args)) == 1


@pytest.mark.parametrize("name", tomllib.loads(sweep.Args.file.read_text()))
def test_every_arm_of_the_projects_studies_is_accepted(name):
    for run in sweep.read_studies(sweep.Args((name,), seeds=(101,)))[name]:
        script = importlib.import_module(Path(run.command[0]).stem)
        validate_args(args := tyro.cli(script.Args, args=run.command[1:]))
        getattr(script, "check_args", validate_args)(args)


@pytest.mark.parametrize(
    ("arms", "changes", "cause"),
    [
        ('a = "SCRIPT"', dict(studies=("t",)), "these studies: s"),
        ('a = "SCRIPT"', dict(arms=("b",)), "--arms must be among a"),
        ('a = "SCRIPT"', dict(jobs=0), "above 0"),
        ('a = "SCRIPT"', dict(head="seeds = [1]"), "missing 'steps'"),
        ('a = "SCRIPT"', dict(head="seeds = [1]\nsteps = 1\nstep = 2"), "unknown key, step"),
        ('a = "SCRIPT"', dict(head="seeds = [1]\nsteps = 1e6"), "whole numbers"),
        ('a = "SCRIPT"\nb = "nowhere.py"', {}, "s.b names no script"),
        ('a = "SCRIPT"\nb = ""', {}, "the arm s.b is empty"),
        ("a = ", {}, "cannot use"),
        ('a = "SCRIPT"', dict(head='seeds = [1]\nsteps = 1\neach = "15"'), "s.each must be a list"),
        ('a = "SCRIPT"\n[s.choices.A]\nx = [1]', {}, "s.choices.A names no arm"),
        ('a = "SCRIPT"\n[s.choices.a]\nx = "12"', {}, "s.choices.a.x must be a list"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(study, arms, changes, cause):
    assert cause in get_exit_status(args := study(arms, **changes)) and not args.out.exists()


def test_a_search_draws_the_same_distinct_settings_every_time(tmp_path):
    study = {"seeds": [1], "steps": 1, "draws": 5, "arms": {"a": "baselines/rnd_dqn.py", "b": "baselines/apt_dqn.py"}}
    study["choices"] = {"a": {"end-e": [0.1, 0.2, 0.3], "idle-cost": [0, 1]}}
    first, second = (sweep.list_runs(sweep.Args(("s",), out=tmp_path), "s", study) for _ in range(2))
    assert first == second and len(first["b"]) == 1
    assert len({tuple(run.command) for run in first["a"]}) == len({run.directory for run in first["a"]}) == 5
    assert all(run.command[1::2] == ["--end-e", "--idle-cost", "--seed"] for run in first["a"])
