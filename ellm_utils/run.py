"""The run directory: its lock, configuration, signals, episode log and checkpoints."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import json
import os
import shutil
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import threadpoolctl
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from ellm_envs.statistics import EpisodeStatistics, measure_episodes
from ellm_utils import checkpoint as checkpoints
from ellm_utils.checkpoint import Checkpoint, read_checkpoint, write_atomically
from ellm_utils.cli import fail, format_flag, parse_flags, require, validate_args
from ellm_utils.identity import (
    FLAGS_OF_FORMAT_1,
    RESUMABLE_FLAGS,
    UNKNOWN_CODE,
    compute_digest,
    describe_guide,
    get_env_name,
    hash_code,
)
from ellm_utils.migration import replay_live_episodes

PACKAGES = ("torch", "numpy", "crafter", "gymnasium", "transformers", "sentence-transformers")
LOG_PERIOD = 10_000  # steps


def parse_args(args_type: Any, argv: list[str] | None = None, get_defaults: Callable[[Any], dict] | None = None) -> Any:
    """Omitted flags take the values of the run that --resume --run-dir names, or else those of `get_defaults(args)`."""
    args = parse_flags(args_type, argv, {})
    if args.resume and args.run_dir:
        defaults = checkpoints.load_file(args.run_dir, verify=False)["args"]
        defaults |= {"goals_file": None}  # the checkpoint holds the scores
    else:
        defaults = get_defaults(args) if get_defaults else {}
    return parse_flags(args_type, argv, defaults)


def keep_format_1_flags(args: Any, run: dict[str, Any]) -> Any:
    """For a `run` that began in format 1, a copy of `args` in which later flags that are at their default are off."""
    if "identity" in run and run["identity"]["code"][0] != UNKNOWN_CODE:
        return args
    names = [name for name in FLAGS_OF_FORMAT_1 if getattr(args, name, None) == getattr(type(args), name, "")]
    return dataclasses.replace(args, **{name: FLAGS_OF_FORMAT_1[name] for name in names})


def list_changed_flags(args: Any, run: dict[str, Any]) -> list[str]:
    """How `args` differ from those of `run`, which is a checkpoint or a config."""
    args, saved = keep_format_1_flags(args, run), vars(type(args)()) | FLAGS_OF_FORMAT_1 | run["args"]
    names = [name for name, value in vars(args).items() if name not in RESUMABLE_FLAGS and saved[name] != value]
    return [f"{format_flag(name)} was {saved[name]}, not {getattr(args, name)}" for name in names]


class Run:
    """A context manager around training. Errors of the file system, the cache and the model leave it as one line."""

    def __init__(self, script: str, args: Any, default_name: str) -> None:
        validate_args(args)
        require(not args.track or importlib.util.find_spec("wandb"), "--track needs wandb: pip install wandb")
        self.script, self.args = script, args
        self.script_file = Path(inspect.getfile(type(args)))
        self.source = self.script_file.read_bytes()
        self.code = hash_code(self.script_file, get_env_name(vars(args)))
        self.prefix = f"{args.exp_name or default_name}_seed{args.seed}_"
        self.global_step, self.seconds, self.log_bytes = 0, 0.0, 0
        self.stop_signal = 0
        self.resources = contextlib.ExitStack()
        self.directory = self.find_directory()
        self.is_directory_new = not self.directory.exists()
        self.checkpoint: Checkpoint = {}  # the one to resume from, until `start`
        torch.set_num_threads(args.threads)
        threadpoolctl.threadpool_limits(1, "blas")  # NumPy's idle threads spin, and take cores from torch's
        torch.set_float32_matmul_precision("medium")  # bfloat16 products where the hardware has them
        torch.manual_seed(args.seed)

    def find_directory(self) -> Path:
        args, goals_file = self.args, getattr(self.args, "goals_file", None)
        if args.run_dir:
            return Path(args.run_dir).expanduser()
        if not args.resume:
            settings = {name: value for name, value in vars(args).items() if name not in RESUMABLE_FLAGS}
            digest = compute_digest([settings, goals_file, self.code, self.script_file.name])[:6]
            return Path("runs", f"{self.prefix}{digest}_{time.strftime('%Y%m%d-%H%M%S')}")
        candidates = []
        for path in Path("runs").glob(f"{self.prefix}*/config.json"):
            config = json.loads(path.read_bytes())
            is_same_file = config.get("script_file", self.script_file.name) == self.script_file.name
            has_same_goals = config["args"].get("goals_file") == goals_file
            if is_same_file and has_same_goals and not list_changed_flags(args, config):
                has_same_code = config.get("identity", {}).get("code", [])[-1:] == [self.code]
                candidates.append((has_same_code, path.parent.name.rpartition("_")[2], path.parent))
        require(candidates, "no run in runs/ has these settings; give --run-dir")
        return max(candidates)[2]

    def __enter__(self) -> "Run":
        args, directory = self.args, self.directory
        try:
            require(not args.resume or directory.is_dir(), f"no checkpoint: there is no {directory}")
            directory.mkdir(parents=True, exist_ok=True)
            self.resources.enter_context(filelock.FileLock(directory / "run.lock", blocking=False))
            self.resources.callback(self.remove_if_unused)
            if args.resume:
                self.checkpoint = read_checkpoint(directory, [self.script], getattr(args, "data_dir", None))
                require("replay_buffer" in self.checkpoint, f"cannot resume {directory}: it holds an exported agent")
                changes = list_changed_flags(args, self.checkpoint)
                require(not changes, f"cannot resume {directory} with other settings: {'; '.join(changes)}")
                vars(args).update(vars(keep_format_1_flags(args, self.checkpoint)))
            else:
                is_empty = {file.name for file in directory.iterdir()} <= {"run.lock", "checkpoint.tmp"}
                require(is_empty, f"{directory} is not empty: add --resume to continue it, or choose another --run-dir")
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        with self.resources:
            if isinstance(error, ConnectionError) and hasattr(self, "log"):  # a server failed, or the budget is spent
                self.save_checkpoint()
                fail(f"{error}. {self.describe_resume()}")
        if isinstance(error, filelock.Timeout):
            fail(f"another process is using {self.directory}")
        if isinstance(error, sqlite3.Error):
            fail(f"cannot use the cache in {self.args.cache_dir}", error)
        if isinstance(error, OSError):
            fail(str(error))
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)

    def remove_if_unused(self) -> None:
        """A run that failed before it started leaves no directory, unless the user made it."""
        if self.is_directory_new and {file.name for file in self.directory.iterdir()} <= {"run.lock"}:
            shutil.rmtree(self.directory, ignore_errors=True)

    def describe_resume(self) -> str:
        return f"Saved; to go on: --resume --run-dir {self.directory}"

    @property
    def stop_requested(self) -> bool:
        return self.stop_signal != 0

    def start(self, envs: Any, components: dict[str, Any], measure: Callable = measure_episodes, **tables: Any) -> None:
        """Restore `envs` and `components` if resuming, and open the logs. `tables` are saved as they are."""
        args, saved = self.args, self.checkpoint
        self.statistics = EpisodeStatistics(args.num_envs, measure)
        self.components = {name: component for name, component in components.items() if component is not None}
        self.components |= {"envs": envs.unwrapped, "statistics": self.statistics}
        self.tables = tables
        self.has_growing_scores = getattr(args, "ask", "") == "generate"
        self.saved_args = vars(args).copy()
        self.identity = {
            "code": [self.code],
            "world": envs.fingerprint[:16],
            "goals": compute_digest(tables["scores"]) if tables.get("scores") and not self.has_growing_scores else "",
            "guide": describe_guide(tables["guide"]) if tables.get("guide") else None,
        }
        if saved:
            self.restore(envs, saved)
            saved.clear()  # unmaps the file, which Windows could not replace otherwise
        else:
            self.write_checkpoint()
        self.log = self.resources.enter_context((self.directory / "episodes.jsonl").open("ab"))
        require(self.log.tell() >= self.log_bytes, f"{self.log.name} is shorter than when the checkpoint was written")
        self.log.truncate(self.log_bytes)  # episodes after the checkpoint will be played again
        self.write_config()
        if args.track:
            self.start_tracking()
        self.writer = self.resources.enter_context(SummaryWriter(self.directory, purge_step=self.global_step + 1))
        options: dict[str, Any] = {"unit": "step", "unit_scale": True, "mininterval": 1}
        self.bar = self.resources.enter_context(tqdm(total=args.total_timesteps, initial=self.global_step, **options))
        self.handlers = self.resources.enter_context(contextlib.ExitStack())
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            self.handlers.callback(signal.signal, number, signal.signal(number, self.request_stop))
        self.saved_step = self.global_step
        self.clock = self.saved_at = time.monotonic()

    def request_stop(self, signal_number: int, frame: Any) -> None:
        self.stop_signal = signal_number

    def restore(self, envs: Any, saved: Checkpoint) -> None:
        args, progress, codes = self.args, saved["progress"], saved["identity"]["code"]
        message = f"cannot resume {self.directory}: the files that describe its world have changed"
        require(saved["identity"]["world"] == self.identity["world"], message)
        vars(self).update(progress)  # global_step, seconds and log_bytes
        self.protect_summary()
        if "goals_file" in self.saved_args:
            self.saved_args["goals_file"] = args.goals_file or saved["args"].get("goals_file")
        if codes[-1] != self.code:
            change = f"from {codes[-1]} to {self.code}"
            print(f"The code has changed since step {self.global_step}, {change}.", file=sys.stderr)
        self.identity = saved["identity"] | {"code": codes if codes[-1] == self.code else [*codes, self.code]}
        try:
            for name, component in self.components.items():
                if name in saved:
                    checkpoints.load_state(component, saved[name])
        except (RuntimeError, ValueError) as error:
            fail(f"cannot resume {self.directory}: its {name} does not fit this code", error)
        if "live_episodes" in saved:
            replay_live_episodes(args, envs, self.components, saved["live_episodes"])

    def protect_summary(self) -> None:
        """Keep an earlier result from being replaced by another step's, or from being filed under new settings."""
        summary_file = self.directory / "summary.json"
        if not summary_file.exists():
            return
        summary = json.loads(summary_file.read_bytes())
        message = f"{self.directory} has trained beyond its summary; give --total-timesteps {self.global_step} or more"
        require(not self.args.total_timesteps <= summary["steps"] < self.global_step, message)
        if "args" not in summary:  # format 1 kept them only in config.json, which is about to be rewritten
            args = json.loads((self.directory / "config.json").read_bytes())["args"]
            write_atomically(summary_file, summary | {"script": self.script, "args": args})

    def describe(self) -> dict[str, Any]:
        script = {"script": self.script, "script_file": self.script_file.name}
        return script | {"args": self.saved_args, "identity": self.identity}

    def write_config(self) -> None:
        versions = {name: importlib.metadata.version(name) for name in PACKAGES}
        write_atomically(self.directory / "config.json", self.describe() | {"versions": versions})
        (self.directory / f"script_{self.code}.py").write_bytes(self.source)

    def start_tracking(self) -> None:
        import wandb
        from wandb.integration.tensorboard import unpatch

        args, directory = self.args, self.directory.resolve()
        options: dict[str, Any] = {"project": args.wandb_project_name, "entity": args.wandb_entity, "dir": directory}
        options |= {"name": self.prefix.rstrip("_"), "id": compute_digest(str(directory)), "resume": "allow"}
        try:
            self.resources.enter_context(wandb.init(config=self.saved_args, sync_tensorboard=True, **options))
        except wandb.Error as error:
            fail("--track cannot start Weights & Biases", error)
        self.resources.callback(unpatch)

    def build_checkpoint(self) -> Checkpoint:
        progress = {"global_step": self.global_step, "seconds": self.seconds, "log_bytes": self.log_bytes}
        header = {"script": self.script, "format_version": checkpoints.FORMAT_VERSION, "args": self.saved_args}
        states = {name: checkpoints.get_state(component) for name, component in self.components.items()}
        return header | {"identity": self.identity, "progress": progress} | self.tables | states

    def write_checkpoint(self) -> None:
        checkpoint, goals_file = self.build_checkpoint(), self.directory / "goals.json"
        message = (
            f"training diverged by step {self.global_step}: the weights are not finite. The last checkpoint is kept"
        )
        require(checkpoints.is_finite([checkpoint["q_network"], checkpoint["optimizer"]]), message)
        write_atomically(self.directory / "checkpoint.pt", checkpoint)
        # A table that cannot grow is written once, so that edits to it are not lost.
        if checkpoint.get("scores") and (self.has_growing_scores or not goals_file.exists()):
            write_atomically(goals_file, checkpoint["scores"])

    def save_checkpoint(self) -> None:
        self.log.flush()
        os.fsync(self.log.fileno())
        self.log_bytes = os.fstat(self.log.fileno()).st_size
        self.write_checkpoint()
        self.writer.flush()
        self.saved_step, self.saved_at = self.global_step, time.monotonic()

    def count_period_crossings(self, period: int) -> int:
        """How many multiples of `period` the current iteration's `num_envs` steps pass."""
        return (self.global_step + self.args.num_envs) // period - self.global_step // period

    def pop_episode_charts(self) -> dict[str, float]:
        """TensorBoard scalars: the speed, and the means of the episodes that ended since the last call."""
        charts = self.statistics.pop_charts()
        self.bar.set_postfix({tag.partition("/")[2]: charts[tag] for tag in list(charts)[:1]}, refresh=False)
        return charts | {"charts/SPS": self.global_step / max(self.seconds, 1e-9)}

    def log_sample(self, captions: list, goals: list, transition_captions: np.ndarray, rewards: np.ndarray) -> None:
        """Show the step with the highest reward in TensorBoard, indented so that it is not rendered as Markdown."""
        index = rewards.argmax()
        sample = {"Caption": " ".join(captions[index]), "Goals": ", ".join(goals[index])}
        sample |= {"Did": transition_captions[index] or "-", "Reward": f"{rewards[index]:.2f}"}
        self.writer.add_text(
            "sample", "\n".join(f"    {key}: {text}" for key, text in sample.items()), self.global_step
        )

    def finish_iteration(self, env_rewards: np.ndarray, rewards: np.ndarray, info: dict[str, Any]) -> bool:
        """Advance `global_step`, log finished episodes and save if that is due. Return whether charts are due."""
        now, are_charts_due = time.monotonic(), self.count_period_crossings(LOG_PERIOD) > 0
        self.global_step += self.args.num_envs
        self.seconds += now - self.clock
        for record in self.statistics.record_step(env_rewards, rewards, info):
            self.log.write(json.dumps({"step": self.global_step} | record).encode() + b"\n")
        self.bar.update(self.args.num_envs)
        if now - self.saved_at > self.args.checkpoint_seconds:
            self.save_checkpoint()
        self.clock = now
        return are_charts_due

    def finish_training(self) -> Checkpoint:
        """Save, and exit if a signal asked for that. Return the final checkpoint."""
        self.bar.close()
        if self.global_step > self.saved_step:
            self.save_checkpoint()
        self.handlers.close()  # everything is saved, so a signal may end the evaluation at once
        if self.stop_requested:
            print(f"Stopped at step {self.global_step}. {self.describe_resume()}", file=sys.stderr)
            sys.exit(128 + self.stop_signal)
        return self.build_checkpoint()

    def write_summary(self, results: dict[str, Any]) -> dict[str, Any]:
        summary = {"steps": self.global_step, "seconds": round(self.seconds, 2), "llm_queries": 0}
        summary["steps_per_second"] = round(self.global_step / self.seconds, 1)
        if "achievement_rates" in results:
            summary["crafter_score"] = round(self.statistics.compute_crafter_score(), 3)
        summary |= results | self.describe()
        write_atomically(self.directory / "summary.json", summary)
        print(f"Files are in {self.directory}")
        return summary
