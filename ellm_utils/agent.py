"""Loading a checkpoint as an agent, with the script that trained it. Nothing here takes a lock or writes a file."""

import dataclasses
import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ellm_envs.text_panel import add_text_panel
from ellm_utils.checkpoint import Checkpoint, read_checkpoint
from ellm_utils.cli import fail, format_flag, require
from ellm_utils.evaluation import Decision, PolicyLoader, get_world_seeds
from ellm_utils.explanation import Explanation
from ellm_utils.files import PROJECT_DIRECTORY
from ellm_utils.flags import Role, list_flags
from ellm_utils.identity import hash_script, list_changed_settings
from ellm_utils.migration.headers import is_released_script

SCRIPT_PATTERNS = ("[ef]*.py", "*baselines/*.py", "*examples/*.py")  # in a checkout, and in site-packages


def find_script(checkpoint: Checkpoint) -> Path:
    """The script with the code that trained the checkpoint, in the working directory or in this project.

    An agent of an earlier release gets today's version of its script. A run directory is never searched, as running
    a file from it would trust whoever made that directory.
    """
    name, script_hash = checkpoint["script"], checkpoint["script_hash"]
    own_paths = [] if Path("checkpoint.pt").exists() else [*Path().glob("*.py")]
    project_paths = [path for pattern in SCRIPT_PATTERNS for path in PROJECT_DIRECTORY.glob(pattern)]
    for path in sorted(own_paths + project_paths, key=lambda path: path.stem != name):
        if path.is_file() and hash_script(path) == script_hash:
            return path
    for path in project_paths:
        if path.stem == name and is_released_script(name, script_hash):
            if not is_released_script(name, hash_script(path)):
                print(f"Using {path}, which has been edited since it trained this agent.", file=sys.stderr)
            return path
    advice = f"its run directory has a copy, script_{checkpoint['identity']['code'][-1]}.py"
    fail(
        f"no script here has the code that trained this agent ({name}); name one that you trust with --script: {advice}"
    )


def import_script(path: Path) -> ModuleType:
    """Run the file as a module, which may import its neighbours."""
    require(path.is_file(), f"there is no script {path}")
    module = sys.modules[f"ellm_loaded_{path.stem}"] = ModuleType(f"ellm_loaded_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.path.append(str(path.resolve().parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # without a loader, which would write bytecode
    return module


def load_script(checkpoint: Checkpoint, path: str | Path | None, flags: dict[str, Any]) -> tuple[ModuleType, Any]:
    """The script at `path`, or else the checkpoint's own, and its `Args`: the run's, overridden by `flags`."""
    script = import_script(Path(path) if path else find_script(checkpoint))
    require({"Args", "load_policy"} <= vars(script).keys(), f"{script.__file__} must define Args and load_policy")
    values = checkpoint["args"] | dict.fromkeys(list_flags(script.Args, Role.INPUT_FILE)) | flags
    args = script.Args(**{name: value for name, value in values.items() if name in script.Args.__dataclass_fields__})
    for name in set(list_changed_settings(args, checkpoint["settings"])) - flags.keys():
        fail(f"{format_flag(name)} {getattr(args, name)} is missing, or has changed since the agent was trained")
    return script, args


class Episode(Explanation):
    """A policy in one environment, which is stepped by hand. `q_values` belong to the current state."""

    def __init__(self, args: Any, load_policy: PolicyLoader) -> None:
        self.args, self.load_policy = args, load_policy
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Start an episode; by default in the first world of the run's evaluation."""
        self.policy = self.load_policy(1)
        self.envs = self.policy.envs
        self.done = False
        seeds = get_world_seeds(self.args.seed, range(1), evaluation=True) if seed is None else [seed]
        super().__init__(self.decide(*self.envs.reset(seed=seeds)))

    @torch.no_grad()
    def decide(self, obs: np.ndarray, info: dict[str, Any]) -> Decision:
        decision = self.policy(obs, info)
        self.q_values = dict(zip(self.envs.action_names, decision.q_values[0].tolist(), strict=True))
        return decision

    def step(self, action: str | None = None) -> str:
        """Take the named action, or else the greedy one. Return its name."""
        if self.done:
            raise RuntimeError("the episode has ended; call reset()")
        action = action or max(self.q_values, key=self.q_values.__getitem__)
        if action not in self.q_values:
            raise ValueError(f"action must be one of the keys of q_values, not {action!r}")
        _, _, terminations, truncations, info = self.envs.step(np.array([self.envs.action_names.index(action)]))
        self.done = bool(terminations[0] or truncations[0])
        self.update(self.decide(info["final_obs"], info | info["final_info"]))  # from before any autoreset
        return action

    def render(self, panel: bool = False) -> np.ndarray:
        """The frame; with `panel`, beside the text that the video shows."""
        frame = self.envs.render()[0]
        return add_text_panel(frame, self.describe()) if panel else frame


class Agent(Episode):
    """A trained policy, in the script that trained it."""

    def __init__(self, checkpoint: Checkpoint, path: str | Path | None, flags: dict[str, Any]) -> None:
        seed = flags.pop("seed", checkpoint["args"]["seed"])  # of the worlds only: the policy keeps the run's
        self.script, args = load_script(checkpoint, path, {"device": "cpu", "threads": 1, "cache_dir": ""} | flags)
        unknown_flags = flags.keys() - vars(args).keys()
        require(not unknown_flags, f"{checkpoint['script']} has no flag {', '.join(map(format_flag, unknown_flags))}")
        load_policy = functools.partial(self.script.load_policy, args, checkpoint)
        try:
            super().__init__(dataclasses.replace(args, seed=seed), load_policy)
        except RuntimeError as error:
            fail("the checkpoint does not fit this script; name the one that trained it", error)
        is_same_world = self.envs.fingerprint[:16] == checkpoint["identity"]["world"]
        is_world_named = flags.keys() & list_flags(type(args), Role.NAME_OR_PATH)
        require(is_same_world or is_world_named, "the files that describe the agent's world have changed")


def load_agent(source: str | Path, script: str | Path | None = None, **flags: Any) -> Agent:
    """The agent in a run directory or checkpoint file. `flags` override the run's, as in `data_dir="housekeep"`."""
    return Agent(read_checkpoint(source, flags), script, flags)
