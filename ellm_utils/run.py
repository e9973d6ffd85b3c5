"""The run directory: its lock, its configuration, its checkpoints and its summary."""

import contextlib
import functools
import gc
import importlib.metadata
import importlib.util
import shutil
import signal
import sqlite3
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import threadpoolctl
import torch

from ellm_envs.statistics import measure_episodes
from ellm_utils.buffers import RingBuffer
from ellm_utils.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from ellm_utils.cli import fail, require, validate_args
from ellm_utils.evaluation import compute_success_rate, evaluate_policy, get_world_seeds
from ellm_utils.files import read_json, write_json
from ellm_utils.goals_file import read_scores
from ellm_utils.identity import compute_digest, get_settings, hash_code, hash_script
from ellm_utils.language_model import LanguageModel
from ellm_utils.logs import Logs
from ellm_utils.migration.checkpoints import FORMAT_VERSION
from ellm_utils.migration.headers import migrate_summary
from ellm_utils.resume import check_resumable, find_run, get_script_path, parse_args
from ellm_utils.signals import StopSignal
from ellm_utils.training_state import TrainingState

__all__ = ["Run", "parse_args"]
PACKAGES = ("torch", "numpy", "crafter", "gymnasium", "transformers", "sentence-transformers")
LOG_PERIOD = 10_000  # steps


def configure_process(args: Any) -> None:
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.set_float32_matmul_precision("medium")  # bfloat16 products where the hardware has them
    threadpoolctl.threadpool_limits(1, "blas")  # NumPy's idle threads spin, and take cores from torch's
    # Once glibc has freed a block of this size, it keeps smaller ones, which saves hundreds of page faults per update.
    np.empty(30 * 2**20, np.uint8)


class Run:
    """A context manager around training. Errors of the file system, the cache and the model leave it as one line."""

    def __init__(self, args: Any, env_name: str, label: str) -> None:
        """`label` names the directory, unless --exp-name or --run-dir does."""
        validate_args(args)
        require(not args.track or importlib.util.find_spec("wandb"), "--track needs wandb: pip install wandb")
        configure_process(args)
        script = get_script_path(type(args))
        self.args, self.source, self.code = args, script.read_bytes(), hash_code(script)
        self.identity: dict[str, Any] = {"code": [self.code], "world": "", "goals": "", "guide": None}
        self.header = dict(
            script=script.stem,
            script_file=script.name,
            script_hash=hash_script(script),
            env=env_name,
            args=vars(args).copy(),
            settings=get_settings(args),
            identity=self.identity,
        )
        self.name = f"{args.exp_name or label}_seed{args.seed}"
        if args.run_dir:
            self.directory = Path(args.run_dir).expanduser()
        elif args.resume:
            self.directory = find_run(args, f"{self.name}_", script.stem, self.code)
        else:
            digest = compute_digest(self.header)[:6]
            self.directory = Path("runs", f"{self.name}_{digest}_{time.strftime('%Y%m%d-%H%M%S')}")
        self.is_directory_new = not self.directory.exists()
        self.world_seeds = get_world_seeds(args.seed, range(args.num_envs))
        self.progress: dict[str, Any] = dict(global_step=0, seconds=0.0, log_bytes=0, start_time=str(time.time()))
        self.checkpoint: Checkpoint = {}  # the one to resume from, until `start`
        self.resources = contextlib.ExitStack()
        self.stop_signal = StopSignal()

    @property
    def global_step(self) -> int:
        return self.progress["global_step"]

    def __enter__(self) -> "Run":
        args, directory = self.args, self.directory
        try:
            require(not args.resume or directory.is_dir(), f"no checkpoint: there is no {directory}")
            directory.mkdir(parents=True, exist_ok=True)
            self.resources.enter_context(filelock.FileLock(directory / "run.lock", blocking=False))
            self.resources.callback(self.remove_if_unused)
            if args.resume:
                self.checkpoint = read_checkpoint(directory, vars(args))
                check_resumable(args, self.header, self.checkpoint, directory)
            else:
                message = f"{directory} is not empty: add --resume to continue it, or choose another --run-dir"
                require(self.is_empty(), message)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            # The model raises these while it is asked, which is before an iteration changes any state.
            if isinstance(error, ConnectionError | KeyboardInterrupt) and hasattr(self, "saved_step"):
                self.finish_training()
                error = OSError(f"{error}. {self.describe_resume()}") if isinstance(error, OSError) else error
        finally:
            self.resources.__exit__(error_type, error, traceback)
        if isinstance(error, filelock.Timeout):
            fail(f"another process is using {self.directory}")
        if isinstance(error, sqlite3.Error):
            fail(f"cannot use the cache in {self.args.cache_dir}", error)
        if isinstance(error, OSError):
            fail(str(error))
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)

    def is_empty(self) -> bool:
        return all(file.name == "run.lock" or ".tmp" in file.suffixes for file in self.directory.iterdir())

    def remove_if_unused(self) -> None:
        """A run that failed before it started leaves no directory, unless the user made it."""
        if self.is_directory_new and self.is_empty():
            shutil.rmtree(self.directory, ignore_errors=True)

    def describe_resume(self) -> str:
        return f"Saved; to go on: --resume --run-dir {self.directory}"

    def load_scores(self, path: str | None, ask: Any = None, agent: Any = None, facts: Any = None) -> dict:
        """The scores in the goals file at `path`, or else `ask(agent)`. They become part of the identity.

        A resumed run has its scores in the checkpoint, so nothing is asked, and `path` must hold the same scores.
        """
        if path:
            scores = read_scores(path, facts and list(facts))
        elif self.checkpoint:
            scores = self.checkpoint["scores"]
        else:
            with agent.llm.exclusive():
                scores = ask(agent)
        self.identity["goals"] = compute_digest(scores) if scores else ""
        if path and self.checkpoint:
            message = f"cannot resume with other goals: {path} differs from the scores that this run started with"
            require(self.identity["goals"] == self.checkpoint["identity"]["goals"], message)
        return scores

    def start(self, agent: Any, measure: Callable = measure_episodes, **components: Any) -> tuple[Any, dict]:
        """Restore `agent` and `components` if resuming, and save them from now on. Return the first `obs` and `info`.

        `measure` makes the record of a finished episode.
        """
        self.measure = measure
        self.logs = self.resources.enter_context(Logs(self.args.num_envs, measure))
        self.state = TrainingState(agent, components | {"statistics": self.logs.statistics})
        self.identity["world"] = agent.envs.fingerprint[:16]
        self.scores_digest = ""
        if self.checkpoint:
            self.restore(self.checkpoint)
            self.checkpoint.clear()  # unmaps the file, which Windows could not replace otherwise
        else:
            self.save_checkpoint()

        versions = {name: importlib.metadata.version(name) for name in PACKAGES}
        reserved_bytes = sum(buffer.nbytes for buffer in self.state.list_components(RingBuffer))
        config = self.header | {"versions": versions, "reserved_bytes": reserved_bytes}
        write_json(self.directory / "config.json", config)
        (self.directory / f"script_{self.code}.py").write_bytes(self.source)
        self.logs.open(self.args, self.directory, self.name, self.progress)
        self.writer, self.log_sample = self.logs.writer, self.logs.log_sample
        self.resources.enter_context(self.stop_signal).listen()
        gc.freeze()  # the libraries' many objects would otherwise be scanned again and again
        self.resources.callback(gc.unfreeze)
        self.resources.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)  # an iteration makes thousands of containers, and no cycles
        self.saved_step = self.global_step
        self.clock = self.saved_at = time.monotonic()
        return agent.envs.get_observation()

    def restore(self, saved: Checkpoint) -> None:
        message = f"cannot resume {self.directory}: the files that describe its world have changed"
        require(saved["identity"]["world"] == self.identity["world"], message)
        self.progress = saved["progress"]
        self.protect_summary()
        for name, value in vars(self.args).items():  # an input file stays on record, though it is not read again
            if value is None:
                self.header["args"][name] = saved["args"].get(name)

        codes = saved["identity"]["code"]
        if codes[-1] != self.code:
            change = f"from {codes[-1]} to {self.code}"
            print(f"The code has changed since step {self.global_step}, {change}.", file=sys.stderr)
            codes.append(self.code)
        self.identity |= saved["identity"]
        self.scores_digest = compute_digest(saved.get("scores"))
        try:
            self.state.restore(saved)
        except (RuntimeError, ValueError, LookupError) as error:
            fail(f"cannot resume {self.directory}: its checkpoint does not fit this code", error)

    def protect_summary(self) -> None:
        """Keep an earlier result from being replaced by another step's, or from being filed under new settings."""
        path = self.directory / "summary.json"
        if path.exists():
            summary = migrate_summary(*(read_json(path.with_stem(name)) for name in ("summary", "config", "goals")))
            advice = f"give --total-timesteps {self.global_step} or more"
            is_beyond = self.args.total_timesteps <= summary["steps"] < self.global_step
            require(not is_beyond, f"{self.directory} has trained beyond its summary; {advice}")
            write_json(path, summary)

    def build_checkpoint(self) -> Checkpoint:
        return self.state.save() | self.header | {"format_version": FORMAT_VERSION, "progress": self.progress}

    def save_checkpoint(self) -> None:
        message = f"training diverged by step {self.global_step}: the weights are not finite"
        require(self.state.is_finite(), f"{message}. The last checkpoint is kept")
        if self.global_step:
            self.progress["log_bytes"] = self.logs.flush()
        checkpoint = self.build_checkpoint()
        write_checkpoint(self.directory / "checkpoint.pt", checkpoint)
        # goals.json is rewritten only when the table has grown, so that edits to it are not lost.
        if checkpoint.get("scores") and (digest := compute_digest(checkpoint["scores"])) != self.scores_digest:
            write_json(self.directory / "goals.json", checkpoint["scores"])
            self.scores_digest = digest
        self.saved_step, self.saved_at = self.global_step, time.monotonic()

    def is_training(self) -> bool:
        return self.global_step < self.args.total_timesteps and not self.stop_signal.number

    def count_period_crossings(self, period: int) -> int:
        """How many multiples of `period` the current iteration's `num_envs` steps pass."""
        return (self.global_step + self.args.num_envs) // period - self.global_step // period

    def finish_iteration(self, info: dict, env_rewards: np.ndarray, rewards: np.ndarray, **terms: np.ndarray) -> bool:
        """Advance `global_step`, log finished episodes and save if that is due. Return whether charts are due.

        `rewards` are those that are trained on, and `terms` are their parts, each of which is logged under its name.
        """
        now, are_charts_due = time.monotonic(), self.count_period_crossings(LOG_PERIOD) > 0
        self.progress["global_step"] += self.args.num_envs
        self.progress["seconds"] += now - self.clock
        self.logs.record_step(info, env_rewards, rewards, terms)
        if now - self.saved_at > self.args.checkpoint_seconds:
            self.save_checkpoint()
        self.clock = now
        return are_charts_due

    def pop_charts(self) -> dict[str, float]:
        charts = self.logs.pop_charts()
        for llm in self.state.list_components(LanguageModel):
            charts |= {"llm/queries": llm.query_count, "llm/cache_hits": llm.hit_count}
        return charts

    def finish_training(self) -> None:
        """Save, and exit if a signal asked for that."""
        self.logs.bar.close()
        if self.global_step > self.saved_step:
            self.save_checkpoint()
        self.stop_signal.close()  # everything is saved, so a signal may end the evaluation at once
        if self.stop_signal.number:
            print(f"Stopped at step {self.global_step}. {self.describe_resume()}", file=sys.stderr)
            sys.exit(128 + self.stop_signal.number)

    def measure_success_rate(self, load_policy: Callable) -> float:
        """A quick evaluation of the agent as it is now."""
        return compute_success_rate(self.args, functools.partial(load_policy, self.args, self.build_checkpoint()))

    def evaluate(self, load_policy: Callable, *observers: Callable, **options: Any) -> dict[str, Any]:
        """Evaluate `load_policy(args, checkpoint, num_envs, **options)`, and show each step to the `observers`."""
        self.finish_training()
        if not self.state.is_trained():
            print(f"Nothing was learned: the network had no update in {self.global_step} steps.", file=sys.stderr)
        load_policy = functools.partial(load_policy, self.args, self.build_checkpoint(), **options)
        return evaluate_policy(self.args, load_policy, self.directory, self.measure, observers)

    def write_summary(self, results: dict[str, Any]) -> dict[str, Any]:
        summary = {
            "steps": self.global_step,
            "seconds": round(self.progress["seconds"], 2),
            "steps_per_second": round(self.global_step / self.progress["seconds"], 1),
            "llm_queries": sum(llm.query_count for llm in self.state.list_components(LanguageModel)),
            "is_trained": self.state.is_trained(),
        }
        if "achievement_rates" in results:
            summary["crafter_score"] = round(self.logs.statistics.compute_crafter_score(), 3)
        summary |= results | self.header
        write_json(self.directory / "summary.json", summary)
        print(f"Files are in {self.directory}")
        return summary
