"""Run named studies from tools/studies.toml: one run per core, or on Slurm. Run it again to go on where it stopped.

python tools/sweep.py crafter
python tools/sweep.py crafter ablations --arms ellm novelty --seeds 101 102
python tools/sweep.py housekeep --slurm --partition cpu
"""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import submitit
import tyro

from ellm_utils.files import read_json
from ellm_utils.flags import RESUMABLE_SETTINGS
from ellm_utils.identity import compute_digest, hash_code
from ellm_utils.memory import get_available_memory
from ellm_utils.migration.headers import migrate_header

ROOT = Path(__file__).resolve().parents[1]
BYTES_PER_RUN = 1_500_000_000  # without the replay buffer, whose size each run reports when it starts


@dataclasses.dataclass
class Args:
    """Finished runs are skipped, the others are started or resumed, and one that fails does not stop the rest."""

    studies: tyro.conf.Positional[tuple[str, ...]]
    """names from --file, run in this order"""
    file: Path = ROOT / "tools/studies.toml"
    out: Path = Path("runs")
    """a run's directory is OUT/STUDY/ARM/seedN"""
    arms: tuple[str, ...] = ()
    """only these arms"""
    seeds: tuple[int, ...] = ()
    """these seeds, in place of the study's"""
    steps: int | None = None
    """this many steps, in place of the study's"""
    flags: str = ""
    """given to every run, as in --flags='--data-dir DIR'"""
    jobs: int = joblib.cpu_count()
    """most local runs at a time (default: the allowed cores); fewer run if their memory would not fit"""
    ignore_code: bool = False
    """reuse and resume runs even if their script's code has changed"""
    slurm: bool = False
    """submit each run as a Slurm job with one core, and wait for them"""
    partition: str | None = None
    """Slurm's partition"""
    minutes: int = 120
    """a Slurm job's time limit; at the limit it is requeued, and resumes"""
    memory_gb: int = 12
    """a Slurm job's memory; 3 is enough with a warm cache or a goals file"""


@dataclasses.dataclass
class Run(submitit.helpers.Checkpointable):
    """One script with its flags and seed. Its output and its flags are kept beside its directory."""

    directory: Path
    command: list[str]
    steps: int

    ignore_code: bool = False

    def is_finished(self) -> bool:
        has_same_inputs = self.read_recorded_command() == self.command and not self.find_changed_input()
        return has_same_inputs and get_evaluated_steps(self.directory) >= self.steps

    def list_file_flags(self) -> dict[str, Path]:
        """The flags whose value is a file, a run directory, or a path in a run that a sweep will make."""
        words = [part for word in self.command for part in (word.split("=", 1) if word.startswith("--") else [word])]
        pairs = [(flag, value) for flag, value in itertools.pairwise(words) if flag.startswith("--")]
        paths = {flag.replace("_", "-"): Path(os.path.expanduser(value)) for flag, value in pairs}
        return {flag: path for flag, path in paths.items() if os.path.isfile(path) or self.find_source_run(path)}

    def find_source_run(self, path: Path) -> Path | None:
        """The run directory that `path` is, or the run of this sweep that it lies in."""
        for directory in (path, path.parent):
            if directory.is_relative_to(self.directory.parents[2]) and re.fullmatch(r"seed\d+", directory.name):
                return directory
        return path if os.path.isfile(path / "config.json") and os.path.isfile(path / "checkpoint.pt") else None

    def get_memory(self) -> int:
        """The bytes that the run needs, as far as they are known."""
        return BYTES_PER_RUN + read_json(self.directory / "config.json").get("reserved_bytes", 0)

    def find_changed_input(self) -> str:
        """The input whose content differs from when the run started, if any. A run of format 1 recorded none."""
        if not (self.directory / "checkpoint.pt").exists():
            return ""
        recorded, paths = read_json(self.directory.with_suffix(".inputs")), self.list_file_flags()
        for flag in recorded.keys() & paths.keys():
            if recorded[flag] != digest_input(paths[flag]):
                return f"{flag} {paths[flag]}"
        codes = read_json(self.directory / "config.json").get("identity", {}).get("code")
        if codes and not self.ignore_code and codes[-1] != hash_code(locate_script(self.command[0])):
            return "code (--ignore-code accepts that)"
        return ""

    def read_recorded_command(self) -> list[str]:
        record = self.directory.with_suffix(".flags")
        return shlex.split(record.read_text("utf-8")) if record.exists() else []

    def get_start_error(self) -> str:
        """Why the run may not start. Changed values are left to the script, which knows those that may change."""
        for source in map(self.find_source_run, self.list_file_flags().values()):
            if source and not is_complete(source):
                return f"it needs the finished run {source}"
        if changed := self.find_changed_input():
            return f"it was started with other content in its {changed}; restore that, or choose another --out"
        dropped = [word for word in self.read_recorded_command() if word.startswith("--") and word not in self.command]
        if dropped and (self.directory / "checkpoint.pt").exists():
            return f"it was started with {dropped[0]}; give that again, or choose another --out"
        return ""

    def start(self) -> subprocess.Popen:
        script, *flags = self.command
        flags += ["--run-dir", str(self.directory), "--total-timesteps", str(self.steps)]
        if (self.directory / "checkpoint.pt").exists():
            flags.append("--resume")
        else:
            self.record_inputs()
        with self.directory.with_suffix(".log").open("ab") as log:
            return subprocess.Popen([sys.executable, locate_script(script), *flags], stdout=log, stderr=log)

    def record_inputs(self) -> None:
        self.directory.parent.mkdir(parents=True, exist_ok=True)
        self.directory.with_suffix(".flags").write_text(shlex.join(self.command) + "\n", "utf-8")
        digests = {flag: digest_input(path) for flag, path in self.list_file_flags().items()}
        if not (self.directory / "checkpoint.pt").exists():  # a resumed run keeps the inputs that it started with
            self.directory.with_suffix(".inputs").write_text(json.dumps(digests))

    def stop(self, process: subprocess.Popen) -> None:
        """Let the script save, if it is still running. Flags that it accepted to the end become the run's own."""
        process.terminate()
        if process.wait() == 0:
            self.record_inputs()

    def read_last_error(self) -> str:
        log = self.directory.with_suffix(".log")
        last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2] if log.exists() else ""
        return last if last.startswith("error: ") else f"see {log}"

    def __call__(self) -> None:
        """The body of a Slurm job."""
        # Slurm's warning of the time limit goes to every process. It is meant for submitit, and would kill the script.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        process = self.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            if process.wait() in (128 + signal.SIGTERM, -signal.SIGTERM):
                os._exit(1)  # Slurm stopped it and may requeue it, so submitit must not note a result
        finally:
            self.stop(process)


def locate_script(name: str) -> Path:
    """A script in the working directory, or else in the project."""
    return Path(name).resolve() if Path(name).is_file() else ROOT / name


def split_words(command: str) -> list[str]:
    """Split as a shell does. On Windows a backslash separates directories, so it escapes nothing."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)


def get_evaluated_steps(directory: Path) -> int:
    return read_json(directory / "summary.json").get("steps", 0)


def is_complete(directory: Path) -> bool:
    """Whether the run was evaluated, and is not set to go further."""
    total_steps = read_json(directory / "config.json").get("args", {}).get("total_timesteps", 1)
    return get_evaluated_steps(directory) >= total_steps


def digest_input(path: Path) -> str:
    """A digest of a file's bytes, or of a run's identity, seed and steps."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    config = read_json(path / "config.json")
    settings = migrate_header(config)["settings"] if config else {}
    settings = {name: value for name, value in settings.items() if name not in RESUMABLE_SETTINGS}
    return compute_digest([config.get("identity"), settings, get_evaluated_steps(path)])


def draw_arms(name: str, study: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each arm's name, directory and command. One with `choices` becomes `draws` distinct settings, always the same."""
    arms = []
    for arm, command in study["arms"].items():
        if not command.split():
            raise ValueError(f"the arm {name}.{arm} is empty; it must name a script")
        if not (choices := study.get("choices", {}).get(arm)):
            arms.append((arm, arm, command))
            continue
        shape = [len(values) for values in choices.values()]
        for number, point in enumerate(random.Random(0).sample(range(math.prod(shape)), study["draws"])):
            pairs = zip(choices.items(), np.unravel_index(point, shape), strict=True)
            flags = [f"--{flag} {values[index]}" for (flag, values), index in pairs]
            arms.append((arm, f"{arm}-{number}", " ".join([command, *flags])))
    return arms


def list_runs(args: Args, name: str, study: dict[str, Any]) -> dict[str, list[Run]]:
    """The runs of each arm: one for each seed and each value of {each}."""
    if unknown := study.keys() - {"seeds", "steps", "each", "flags", "arms", "choices", "draws"}:
        raise ValueError(f"{name} has an unknown key, {min(unknown)}")
    seeds, steps, values = args.seeds or study["seeds"], args.steps or study["steps"], study.get("each", [""])
    if not (seeds and values and study["arms"]) or {type(number) for number in (*seeds, steps)} != {int} or steps < 1:
        raise ValueError(f"{name} needs arms, and whole numbers for its seeds and steps")
    if not isinstance(values, list):
        raise ValueError(f"{name}.each must be a list, as in each = [15], not {values!r}")
    for arm, choices in study.get("choices", {}).items():
        if arm not in study["arms"]:
            raise ValueError(f"{name}.choices.{arm} names no arm; the arms are {', '.join(study['arms'])}")
        for flag in choices:
            if not isinstance(choices[flag], list):
                raise ValueError(f"{name}.choices.{arm}.{flag} must be a list, not {choices[flag]!r}")
    runs: dict[str, list[Run]] = {}
    for seed, each, (arm, label, command) in itertools.product(dict.fromkeys(seeds), values, draw_arms(name, study)):
        script, *arm_flags = split_words(command)
        words = [script, *split_words(study.get("flags", "")), *arm_flags]  # a later flag overrides an earlier one
        words = [word.format(seed=seed, each=each, out=args.out.resolve()) for word in words]
        if not locate_script(words[0]).is_file():
            raise ValueError(f"{name}.{arm} names no script: {words[0]}")
        directory = args.out.resolve() / name / f"{label}-{each}".strip("-") / f"seed{seed}"
        runs.setdefault(arm, []).append(
            Run(directory, [*words, "--seed", str(seed), *split_words(args.flags)], steps, args.ignore_code)
        )
    return runs


def read_studies(args: Args) -> dict[str, list[Run]]:
    """The chosen runs of each study, seed by seed, so that a sweep that is cut short has compared every arm."""
    try:
        studies = tomllib.loads(args.file.read_text("utf-8-sig"))
        if not args.studies or set(args.studies) - studies.keys():
            sys.exit(f"error: name one or more of these studies: {', '.join(studies)}")
        arms = {name: list_runs(args, name, studies[name]) for name in args.studies}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        sys.exit(f"error: cannot use {args.file} ({'missing ' * isinstance(error, KeyError)}{error})")
    if set(args.arms) - set(known := [arm for study in arms.values() for arm in study]):
        sys.exit(f"error: --arms must be among {', '.join(dict.fromkeys(known))}")
    chosen = {name: [study[arm] for arm in study if not args.arms or arm in args.arms] for name, study in arms.items()}
    return {
        name: [run for row in itertools.zip_longest(*lists) for run in row if run] for name, lists in chosen.items()
    }


def run_locally(args: Args, runs: list[Run]) -> None:
    waiting = runs.copy()
    live: dict[subprocess.Popen, Run] = {}
    available_memory = get_available_memory()
    try:
        while waiting or live:
            spare_memory = available_memory - sum(run.get_memory() for run in live.values())
            if spare_memory < 0 and len(live) > 1:  # a run needs more than was known, so the newest one must wait
                process, run = live.popitem()
                run.stop(process)
                waiting.insert(0, run)
            elif waiting and len(live) < args.jobs and (not live or waiting[0].get_memory() <= spare_memory):
                run = waiting.pop(0)
                live[run.start()] = run
                print(f"Running {run.directory}", flush=True)
            else:
                time.sleep(0.1)
            for process in [process for process in live if process.poll() is not None]:
                live.pop(process).stop(process)
    finally:
        for process, run in live.items():
            run.stop(process)


def run_on_slurm(args: Args, runs: list[Run]) -> None:
    executor = submitit.AutoExecutor(args.out / "slurm", cluster="slurm", slurm_max_num_timeout=100)
    executor.update_parameters(name="ellm", cpus_per_task=1, mem_gb=args.memory_gb, timeout_min=args.minutes)
    executor.update_parameters(slurm_partition=args.partition, slurm_signal_delay_s=30)
    jobs = executor.submit_array(runs)
    print(f"Submitted {len(jobs)} runs", flush=True)
    try:
        for job in jobs:
            job.wait()
    finally:
        for job in jobs:
            job.cancel(check=False)


def main(args: Args) -> None:
    if min(args.jobs, args.minutes, args.memory_gb, 1 if args.steps is None else args.steps) < 1:
        sys.exit("error: --jobs, --steps, --minutes and --memory-gb must be above 0")
    failures = 0
    for name, runs in read_studies(args).items():
        start_errors = {run.directory: run.get_start_error() for run in runs if not run.is_finished()}
        try:
            if ready := [run for run in runs if start_errors.get(run.directory) == ""]:
                (run_on_slurm if args.slurm else run_locally)(args, ready)
        except (OSError, RuntimeError) as error:
            sys.exit(f"error: cannot start {name}: {error}")
        for run in (failed := [run for run in runs if not run.is_finished()]):
            print(
                f"Failed: {run.directory}: {start_errors.get(run.directory) or run.read_last_error()}", file=sys.stderr
            )
        print(f"{name}: {len(runs) - len(failed)} of {len(runs)} runs are finished, in {args.out / name}", flush=True)
        failures += len(failed)
    sys.exit(f"error: {failures} of the runs failed" if failures else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(tyro.cli(Args))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
