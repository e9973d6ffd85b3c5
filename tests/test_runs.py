"""The command line, the run directory, resuming, and bad input."""

import functools
import json
import shutil
import signal
import sys
import time
import types
from pathlib import Path

import enjoy
import filelock
import imageio.v2 as imageio
import pytest
import report
import threadpoolctl
import torch
from conftest import (
    assert_resume_changes_nothing,
    format_command_line,
    get_exit_message,
    read_outcome,
    resume_run,
    run_script,
    start_process,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ellm_dqn_crafter as ellm
from ellm_envs.crafter.env import CrafterVectorEnv
from ellm_envs.crafter.state import ACHIEVEMENTS
from ellm_utils.checkpoint import read_checkpoint
from ellm_utils.memory import get_available_memory


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir() if file.is_file()}


def test_the_run_directory(make_args, capsys):
    args = make_args(total_timesteps=10_000, num_envs=100, train_frequency=500, capture_video=True)
    summary, directory = ellm.main(args), Path(args.run_dir)
    assert json.loads((directory / "summary.json").read_text()) == summary
    assert summary["steps"] == 10_000
    assert summary["achievements_per_episode"] == sum(summary["achievement_rates"].values())
    assert json.loads((directory / "config.json").read_text())["args"] == summary["args"] == vars(args)
    assert [file.read_bytes() for file in directory.glob("script_*.py")] == [Path(ellm.__file__).read_bytes()]
    record = json.loads((directory / "episodes.jsonl").read_text().splitlines()[0])
    assert set(record) == {
        "step",
        "length",
        "reward",
        "intrinsic_reward",
        "goal_reward",
        "idle_cost",
        *(f"achievement_{a}" for a in ACHIEVEMENTS),
    }
    tags = EventAccumulator(args.run_dir).Reload().Tags()
    assert {"charts/episodic_return", "charts/SPS", "losses/td_loss", "charts/crafter_score"} <= set(tags["scalars"])
    assert {"achievements/eat_cow", "llm/cache_hits"} <= set(tags["scalars"])
    assert tags["tensors"] == ["sample/text_summary"]
    with imageio.get_reader(directory / "video.mp4") as video:
        assert video.get_data(20).shape == (288, 800, 3)
    assert "collect_wood" in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes",
    [
        dict(obs="pixels"),
        dict(rules="stock", actions="stock"),
        dict(goals="oracle", goals_file=None, false_negatives=0.3, false_positives=0.1),
        dict(goals="novelty", goals_file=None, once_per_episode=False, threshold=0.5),
    ],
)
def test_an_extended_run_equals_an_uninterrupted_one(make_args, changes):
    assert_resume_changes_nothing(make_args, 280, 560, buffer_size=240, num_envs=8, train_frequency=40, **changes)


@pytest.fixture
def interrupt_handler():
    """Python's usual handler of SIGINT, which a process that was started in the background lacks."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.full_episodes
def test_kills_and_signals_change_nothing(make_args, monkeypatch, capsys, interrupt_handler):
    settings = dict(total_timesteps=8000, num_envs=16, train_frequency=160, checkpoint_seconds=0.2)
    whole, interrupted = (make_args(name, **settings) for name in ("whole", "interrupted"))
    ellm.main(whole)
    log, process = Path(interrupted.run_dir, "episodes.jsonl"), start_process(interrupted)
    while process.poll() is None and (not log.exists() or log.read_text().count("\n") < 15):
        time.sleep(0.01)
    process.kill()
    assert process.communicate() and process.returncode == -signal.SIGKILL
    log.write_text(log.read_text() + '{"step": 12')  # a line that the kill cut short
    interrupted.resume = True

    def send_signal(number, first_step, args, step, compute_schedules=ellm.compute_schedules):
        if step == first_step + 160:
            signal.raise_signal(number)
        return compute_schedules(args, step)

    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143)]:
        first_step = read_checkpoint(log.parent)["progress"]["global_step"]
        monkeypatch.setattr(ellm, "compute_schedules", functools.partial(send_signal, number, first_step))
        with pytest.raises(SystemExit, match=str(status)):
            ellm.main(interrupted)
        assert f"Stopped at step {first_step + 176}." in capsys.readouterr().err
        assert read_checkpoint(log.parent)["progress"]["global_step"] == first_step + 176
    ellm.main(interrupted)
    assert read_outcome(interrupted.run_dir) == read_outcome(whole.run_dir)


def test_ctrl_c_during_evaluation_exits_with_130(make_args, monkeypatch, interrupt_handler):
    monkeypatch.setattr(ellm, "load_policy", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        ellm.main(make_args(total_timesteps=8))


def test_numpy_gets_one_thread_however_many_torch_has(make_args):
    with threadpoolctl.threadpool_limits(2, "blas"):
        ellm.main(make_args(total_timesteps=4, eval_episodes=1, threads=2))
        assert all(pool["num_threads"] == 1 for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")


def test_resuming_a_finished_run_only_evaluates(make_args):
    summary = ellm.main(make_args())
    before = read_files(make_args().run_dir)
    assert ellm.main(make_args(resume=True)) | {"args": None} == summary | {"args": None}
    changed = {name for name, _ in before.items() - read_files(make_args().run_dir).items()}
    assert changed == {"config.json", "summary.json"}  # which now record --resume


def test_the_same_command_with_resume_finds_its_run(make_args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = format_command_line(make_args(run_dir=None, exp_name="my idea", total_timesteps=200))
    assert "no run in runs/" in get_exit_message(make_args(run_dir=None, resume=True))
    assert run_script(ellm, *words)["seconds"] == run_script(ellm, *words, "--resume")["seconds"]
    (directory,) = Path("runs").iterdir()
    assert directory.name.startswith("my idea_seed1_")


def test_resuming_prefers_the_run_with_the_same_length(make_args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (800, 200):
        ellm.main(make_args(run_dir=None, total_timesteps=steps, eval_episodes=1))
    ellm.main(make_args(run_dir=None, total_timesteps=800, eval_episodes=1, resume=True, capture_video=True))
    steps = {path.parent: json.loads(path.read_text())["steps"] for path in Path("runs").glob("*/summary.json")}
    assert sorted(steps.values()) == [200, 800] and [steps[path.parent] for path in Path().rglob("*.mp4")] == [800]


def test_a_script_without_a_file_gets_one_line(monkeypatch):
    cell = types.ModuleType("notebook_cell")
    monkeypatch.setitem(sys.modules, cell.__name__, cell)
    exec(Path(ellm.__file__).read_text("utf-8"), vars(cell))
    with pytest.raises(SystemExit, match="%%writefile"):
        cell.parse_args(cell.Args)


def test_evaluation_worlds_are_unseen(make_args, monkeypatch):
    worlds, start_episode = {}, CrafterVectorEnv.start_episode

    def record_world(envs, index, *arguments):
        start_episode(envs, index, *arguments)
        worlds.setdefault(envs.num_envs, set()).add(envs.games["materials"][index].tobytes())

    monkeypatch.setattr(CrafterVectorEnv, "start_episode", record_world)
    ellm.main(make_args(num_envs=4, eval_episodes=3))
    assert len(worlds[4]) > 8 and len(worlds[3]) >= 3 and not worlds[4] & worlds[3]


def test_a_used_directory_is_never_overwritten(make_args, goals_file):
    ellm.main(make_args(total_timesteps=200))
    before = read_files(make_args().run_dir)
    assert "add --resume" in get_exit_message(make_args())
    assert "--gamma was" in get_exit_message(make_args(resume=True, gamma=0.5))
    goals_file.write_text('{"You see tree.": {"chop tree": 1}}')
    assert "other goals" in get_exit_message(make_args(resume=True))
    assert read_files(make_args().run_dir) == before


def test_two_processes_do_not_share_a_directory(make_args):
    with filelock.FileLock(Path(make_args().run_dir, "run.lock")):
        assert "another process is using" in get_exit_message(make_args())


def test_divergence_is_an_error_that_keeps_the_last_finite_checkpoint(make_args):
    args = make_args(learning_rate=1e18)
    assert "diverged" in get_exit_message(args)
    assert all(tensor.isfinite().all() for tensor in read_checkpoint(args.run_dir)["q_network"].values())
    assert not Path(args.run_dir, "summary.json").exists()


def test_a_failed_save_is_one_line_and_leaves_the_old_checkpoint(make_args):
    resource = pytest.importorskip("resource")
    ellm.main(args := make_args(total_timesteps=8))
    limit = Path(args.run_dir, "checkpoint.pt").stat().st_size + 1000
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        message = get_exit_message(make_args(resume=True, total_timesteps=200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and "File too large" in message
    assert not list(Path(args.run_dir).glob("*.tmp*")) and read_checkpoint(args.run_dir)["progress"]["global_step"] == 8


@pytest.mark.parametrize(
    ("group", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_available_memory_respects_a_control_groups_limit(tmp_path, group, file):
    for path, text in {
        "proc/self/cgroup": group,
        "sys/fs/cgroup/memory.max": "max",
        f"sys/fs/cgroup/{file}": "1",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    assert get_available_memory(tmp_path) < 1 < get_available_memory(tmp_path / "elsewhere")


@pytest.mark.slow
def test_tracking_logs_to_wandb(make_args, monkeypatch, tmp_path):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    args = make_args(total_timesteps=10_000, num_envs=100, train_frequency=500, track=True, wandb_project_name="lesson")
    process = start_process(args)
    assert process.communicate() and process.returncode == 0
    (record,) = Path(args.run_dir).glob("wandb/offline-run-*/*.wandb")
    assert b"lesson" in record.read_bytes() and b"charts/SPS" in record.read_bytes()


def test_wandb_gets_the_exit_code_and_an_id_for_each_run(make_args, monkeypatch):
    import wandb

    calls = []

    def init(**options):
        return types.SimpleNamespace(finish=lambda exit_code: calls.append((options["id"], exit_code)))

    monkeypatch.setattr(wandb, "init", init)
    assert "diverged" in get_exit_message(args := make_args(track=True, learning_rate=1e30, total_timesteps=200))
    shutil.rmtree(args.run_dir)
    for resume in (False, True):
        ellm.main(make_args(track=True, total_timesteps=8, resume=resume))
    ids, exit_codes = zip(*calls)
    assert exit_codes == (1, 0, 0) and ids[0] != ids[1] == ids[2]


def test_a_tool_that_cannot_write_gives_one_line_and_leaves_nothing(make_args, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    ellm.main(args := make_args(total_timesteps=8))
    (tmp_path / "output").mkdir()
    monkeypatch.chdir(tmp_path / "output")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for tool, tool_args in (
        (report, report.Args((Path(args.run_dir),))),
        (enjoy, enjoy.Args(args.run_dir, eval_episodes=1)),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            with pytest.raises(SystemExit, match=r"\Aerror: cannot write [^\n]*\Z"):
                tool.main(tool_args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(Path().iterdir())


class CodeOnLoad:
    def __reduce__(self):
        return pytest.fail, ("a checkpoint ran code",)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "pickle", "future"])
def test_a_bad_checkpoint_is_refused(make_args, damage):
    ellm.main(make_args(total_timesteps=200))
    path = Path(make_args().run_dir, "checkpoint.pt")
    data, middle = path.read_bytes(), path.stat().st_size // 2
    if damage in ("truncated", "flipped"):
        path.write_bytes(data[:middle] + (b"\xff" * 200 + data[middle + 200 :] if damage == "flipped" else b""))
    else:
        torch.save(CodeOnLoad() if damage == "pickle" else {"script": "ellm_dqn_crafter", "format_version": 99}, path)
    expected = "format 99" if damage == "future" else "checkpoint.pt is damaged"
    assert expected in get_exit_message(make_args(resume=True))


def test_resuming_by_directory_keeps_the_goals_file_in_the_config(make_args, goals_file):
    ellm.main(args := make_args(total_timesteps=8))
    goals_file.unlink()
    resume_run(ellm, args.run_dir, "--total-timesteps", 16)
    assert json.loads(Path(args.run_dir, "config.json").read_text())["args"]["goals_file"] == str(goals_file)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(num_envs=0), "--num-envs 0: input should be greater than 0"),
        (dict(seed=-1), "--seed -1"),
        (dict(gamma=1.5), "--gamma 1.5: input should be less than or equal to 1"),
        (dict(learning_rate=float("nan")), "--learning-rate"),
        (dict(tau=0.0), "--tau 0.0"),
        (dict(exp_name="../elsewhere"), "--exp-name"),
        (dict(llm="another/model"), "--llm has no effect"),
        (dict(goals="oracle", goals_file=None, llm_base_url="http://127.0.0.1/v1"), "--llm-base-url has no effect"),
        (dict(goals="novelty", goals_file=None, shuffle_scores=True), "--shuffle-scores needs --goals llm"),
        (dict(buffer_size=3), "--buffer-size must exceed"),
        (dict(buffer_size=10**12), "GB of memory"),
        (dict(device="cuda:99"), "not available"),
        (dict(goals="oracle"), "--goals-file"),
        (dict(llm_base_url="http://me:secret@127.0.0.1/v1", ask="generate", goals_file=None), "OPENAI_API_KEY"),
        (dict(llm="./no/such/model", goals_file=None), "cannot load --llm ./no/such/model"),
        (dict(encoder="./no/such/model"), "cannot load --encoder"),
        (dict(goals_file="missing.json"), "missing.json"),
        (dict(resume=True), "no checkpoint"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(make_args, changes, cause):
    assert cause in get_exit_message(make_args(**changes))
    assert not Path(make_args().run_dir).exists()
