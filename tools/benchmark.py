"""Time the simulators and the training scripts against stock `crafter.Env`, in one run on an idle machine.

python tools/benchmark.py
python tools/benchmark.py --train-steps 1000000 --baselines
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import tyro

import ellm_dqn_crafter as ellm
from ellm_utils.cli import validate_args

import crafter  # isort: skip

ROOT = Path(__file__).parents[1]
OBS = ("symbolic", "pixels")
START_UP = """import time, gymnasium, numpy, ellm_envs
start = time.perf_counter()
envs = gymnasium.make_vec("{}", 2, obs="pixels")
envs.reset()
envs.step(numpy.zeros(2, int))
print(time.perf_counter() - start)"""


@dataclasses.dataclass
class Args:
    """Steps per second, as multiples of stock Crafter's under random actions."""

    seconds: float = 10
    """time given to each environment"""
    num_envs: int = 256
    """size of the simulators' batches"""
    train_steps: int = 100_000
    """length of each training run (0: only time the simulators)"""
    goals_file: str | None = None
    """goals for the Crafter runs (default: ask the script's model, or its cache)"""
    scene: str = "Benevolence_1_int"
    """the Housekeep scene"""
    episode: int = 15
    """its episode"""
    data_dir: str | None = None
    """a directory with Housekeep's files (default: download them)"""
    baselines: bool = False
    """also time RND, APT, NovelD, the learned captioner and a downstream task"""
    compile_time: bool = False
    """also time each simulator's start, with an empty and with a warm numba cache"""
    reference: Path | None = None
    """another checkout, whose scripts are timed too"""
    device: str = "cpu"
    """also time each training run on this device: cuda or cuda:N"""


def time_steps(step: Callable[[], int], seconds: float) -> float:
    """Steps per second, after a first call that may compile. `step` returns how many steps it took."""
    step()
    step_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        step_count += step()
    return step_count / (time.perf_counter() - start)


def time_single_env(env: Any, done_fields: slice, seconds: float) -> float:
    rng = np.random.default_rng(0)

    def play_episode() -> int:
        env.reset()
        step_count = 1
        while not any(env.step(int(rng.integers(env.action_space.n)))[done_fields]):
            step_count += 1
        return step_count

    return time_steps(play_episode, seconds)


def time_vector_env(envs: Any, seconds: float) -> float:
    """Each call plays 200 iterations, so that resets occur at their long-run rate from the second call on."""
    rng = np.random.default_rng(0)
    envs.reset(seed=0)

    def play() -> int:
        for actions in rng.integers(envs.single_action_space.n, size=(200, envs.num_envs)):
            envs.step(actions)
        return 200 * envs.num_envs

    return time_steps(play, seconds)


def time_craftax(num_envs: int, seconds: float) -> float:
    """Craftax-Classic with its own autoreset, which generates a world for every environment at every step."""
    import jax
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    rng, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), num_envs)
    state = jax.vmap(env.reset)(keys)[1]

    @jax.jit
    @jax.vmap
    def step_one(key: Any, state: Any, action: Any) -> Any:
        key, step_key = jax.random.split(key)
        return key, *env.step(step_key, state, action)[:2]

    def step() -> int:
        nonlocal keys, state
        keys, _, state = jax.block_until_ready(step_one(keys, state, rng.integers(17, size=num_envs)))
        return num_envs

    step()  # the first step changes the dtypes of the state, so the second compiles again
    return time_steps(step, seconds)


def time_start_up(env_id: str) -> list[float]:
    """Seconds to the first step, with an empty numba cache and then with a warm one."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        command = [sys.executable, "-c", START_UP.format(env_id)]
        return [float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)) for _ in range(2)]


def time_training(root: Path, step_count: int, script: str, *flags: str) -> tuple[float, float]:
    """The script's steps per second, and its peak resident memory in GB, sampled five times a second."""
    with tempfile.TemporaryDirectory() as run_directory, tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, str(root / script), "--run-dir", run_directory, "--total-timesteps", str(step_count)]
        command += [*flags, "--eval-episodes", "1"]
        environment = os.environ | {"PYTHONPATH": str(root)}
        process, memory = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=output, env=environment), 0.0
        while process.poll() is None:
            memory = max(memory, process.memory_info().rss / 1e9)
            time.sleep(0.2)
        if process.returncode:
            output.seek(0)
            last_line = output.read().strip().rpartition("\n")[2]
            sys.exit(last_line or f"error: training ended with status {process.returncode}")
        return json.loads(Path(run_directory, "summary.json").read_text())["steps_per_second"], memory


def list_training_runs(args: Args) -> dict[str, list[str]]:
    goals = ["--goals-file", args.goals_file] if args.goals_file else []
    home = ["--scene", args.scene, "--episode", str(args.episode)]
    home += ["--data-dir", args.data_dir] if args.data_dir else []
    runs = {f"ELLM on Crafter, {obs}": ["ellm_dqn_crafter.py", "--obs", obs, *goals] for obs in OBS}
    runs["ELLM on Crafter, symbolic, `--threads 2`"] = ["ellm_dqn_crafter.py", "--threads", "2", *goals]
    runs["ELLM on Housekeep, symbolic, oracle goals"] = ["ellm_dqn_housekeep.py", "--goals", "oracle", *home]
    for name in ("RND", "APT", "NovelD") if args.baselines else ():
        command = [f"baselines/{name.lower()}_dqn.py", "--language"]
        runs[f"{name} on Crafter, symbolic, `--language`"] = command
        runs[f"{name} on Housekeep, symbolic, `--language`"] = [*command, "--env", "housekeep", *home]
    if args.baselines:  # the captioner's own training is not timed, so it is kept short
        command = ["baselines/ellm_learned_captioner.py", "--captioner-updates", "900", *goals]
        runs["ELLM with a learned captioner, pixels"] = command
        runs["A downstream task from scratch, symbolic"] = ["finetune_guided.py", "--mode", "scratch"]
    return runs


def main(args: Args) -> None:
    if not (args.seconds > 0 and args.train_steps >= 0):
        sys.exit("error: --seconds must be above 0, and --train-steps at least 0")
    validate_args(ellm.Args(device=args.device))
    simulators: dict[str, Any] = {
        "Crafter": {"id": "EllmCrafter-v0", "rules": "stock", "actions": "stock"},
        "Housekeep": {
            "id": "EllmHousekeep-v0",
            "scene": args.scene,
            "episode": args.episode,
            "data_dir": args.data_dir,
        },
    }
    try:
        batches = {
            f"{name}, {obs}": gym.make_vec(num_envs=args.num_envs, obs=obs, **options)
            for name, options in simulators.items()
            for obs in OBS
        }
    except ValueError as error:
        sys.exit(f"error: {error}")
    stock_speed = time_single_env(crafter.Env(seed=0), slice(2, 3), args.seconds)

    def print_row(name: str, speed: float, memory: float | None = None) -> None:
        print(
            f"| {name} | {speed:,.0f} | {speed / stock_speed:.1f} | {f'{memory:.2f}' if memory else ''} |", flush=True
        )

    print("| | Steps/s | Times stock | Peak GB |\n|---|---|---|---|")
    print_row("Stock `crafter.Env`", stock_speed)
    for name, envs in batches.items():
        print_row(f"{name}, {args.num_envs} environments", time_vector_env(envs, args.seconds))
    for name, options in simulators.items():
        print_row(f"{name}, symbolic, `gym.make`", time_single_env(gym.make(**options), slice(2, 4), args.seconds))
    if importlib.util.find_spec("craftax"):
        print_row(f"Craftax-Classic, symbolic, {args.num_envs} environments", time_craftax(args.num_envs, args.seconds))

    for name, command in list_training_runs(args).items() if args.train_steps else ():
        for device in dict.fromkeys(["cpu", args.device]):
            label = name if device == "cpu" else f"{name}, `--device {device}`"
            print_row(label, *time_training(ROOT, args.train_steps, *command, "--device", device))
        if args.reference:
            print_row(f"{name}, reference", *time_training(args.reference.resolve(), args.train_steps, *command))
    for name, options in simulators.items() if args.compile_time else ():
        cold_seconds, warm_seconds = time_start_up(options["id"])
        print(f"\n{name} starts in {cold_seconds:.1f} s with compilation, and then in {warm_seconds:.1f} s.")


if __name__ == "__main__":
    main(tyro.cli(Args))
