"""Loading a checkpoint as an agent, for notebooks and tools. Nothing here takes a lock or writes a file."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ellm_utils.checkpoint import Checkpoint, read_checkpoint
from ellm_utils.cli import fail, require
from ellm_utils.evaluation import get_world_seeds
from ellm_utils.identity import UNKNOWN_CODE, get_env_name, hash_code


def find_script(checkpoint: Checkpoint) -> Path:
    """The installed script, or a file in the working directory that has the code which trained the checkpoint.

    The copy in the run directory is never chosen, as running it would trust whoever made that directory.
    """
    name, code = checkpoint["script"], checkpoint["identity"]["code"][-1]
    spec: Any = importlib.util.find_spec(name) or importlib.util.find_spec(f"ellm_baselines.{name}")
    own_files = [path for path in Path().glob("*.py") if not path.name.startswith("script_")]
    for path in [Path(spec.origin), *own_files]:
        if name.encode() in path.read_bytes() and hash_code(path, get_env_name(checkpoint["args"])) == code:
            return path
    if code != UNKNOWN_CODE:
        print(f"Using the installed {name}; the run's own code is its script_{code}.py.", file=sys.stderr)
    return Path(spec.origin)


def import_script(path: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"ellm_loaded_{path.stem}", path)
    require(spec and path.is_file(), f"there is no script {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # without a loader, which would write bytecode
    return module


def build_args(script: ModuleType, checkpoint: Checkpoint, flags: dict[str, Any]) -> Any:
    known = {name: value for name, value in checkpoint["args"].items() if name in script.Args.__dataclass_fields__}
    return script.Args(**known | flags)


class Agent:
    """A trained policy in one environment. `caption`, `goals` and `q_values` describe the current state."""

    def __init__(self, checkpoint: Checkpoint, script: ModuleType, flags: dict[str, Any]) -> None:
        self.args = build_args(script, checkpoint, {"device": "cpu", "threads": 1, "cache_dir": ""} | flags)
        self.load_policy = functools.partial(script.load_policy, self.args, checkpoint)
        try:
            self.reset()
        except RuntimeError as error:
            fail("the checkpoint does not fit this script; name the one that trained it", error)
        is_same_world = self.envs.fingerprint[:16] == checkpoint["identity"]["world"]
        require(is_same_world or "scene" in flags, "the files that describe the agent's world have changed")

    def reset(self, seed: int | None = None) -> None:
        """Start an episode; by default in the first world of the run's evaluation."""
        self.envs, self.policy = self.load_policy(1)
        self.done = False
        seeds = get_world_seeds(self.args.seed, range(1), evaluation=True) if seed is None else [seed]
        self.observe(*self.envs.reset(seed=seeds))

    def observe(self, obs: np.ndarray, info: dict[str, Any]) -> None:
        with torch.no_grad():
            decision = self.policy(obs, info)
        self.caption = " ".join(decision.captions[0])
        self.goals = [] if decision.goals is None else list(decision.goals[0])
        self.q_values = dict(zip(self.envs.action_names, decision.q_values[0].tolist(), strict=True))

    def step(self, action: str | None = None) -> str:
        """Take the named action, or else the greedy one. Return its name."""
        if self.done:
            raise RuntimeError("the episode has ended; call reset()")
        action = action or max(self.q_values, key=self.q_values.__getitem__)
        if action not in self.q_values:
            raise ValueError(f"action must be one of the keys of q_values, not {action!r}")
        obs, _, terminations, truncations, info = self.envs.step(np.array([self.envs.action_names.index(action)]))
        self.done = bool(terminations[0] or truncations[0])
        if not self.done:
            self.observe(obs, info)
        return action

    def render(self) -> np.ndarray:
        return self.envs.render()[0]


def load_agent(source: str | Path, script: str | Path | None = None, **flags: Any) -> Agent:
    """The agent in a run directory or checkpoint file. `flags` override the run's, as in `data_dir="housekeep"`."""
    checkpoint = read_checkpoint(source, data_dir=flags.get("data_dir"))
    return Agent(checkpoint, import_script(Path(script) if script else find_script(checkpoint)), flags)
