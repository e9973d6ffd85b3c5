"""Checkpoint files: a dict with one state dict per component, beside the run's settings and identity."""

import contextlib
import copy
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ellm_utils.cli import fail, require
from ellm_utils.identity import NEUTRAL_FLAGS
from ellm_utils.migration import migrate_format_1

Checkpoint = dict[str, Any]
FORMAT_VERSION = 2
PRETRAINING_SCRIPTS = (
    "ellm_dqn_crafter",
    "ellm_dqn_housekeep",
    "ellm_learned_captioner",
    "rnd_dqn",
    "apt_dqn",
    "noveld_dqn",
)
SCRIPTS = (*PRETRAINING_SCRIPTS, "finetune_guided")


def get_state(component: Any) -> dict[str, Any]:
    """A component's `state_dict()`, a generator's state, or the attributes that its `state_names` lists."""
    if isinstance(component, np.random.Generator):
        return {"state": json.dumps(component.bit_generator.state)}
    if hasattr(type(component), "state_dict"):
        state = component.state_dict()
    else:
        state = {name: getattr(component, name) for name in component.state_names}
    # Through NumPy, so that torch.save writes only a slice and not the whole storage behind it.
    state = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().numpy(), state)
    return tree_map_only(np.ndarray, torch.from_numpy, state)


def load_state(component: Any, state: dict[str, Any]) -> None:
    """Restore `state` as a copy, so that the checkpoint's file stays mapped by nothing."""
    if isinstance(component, np.random.Generator):
        component.bit_generator.state = json.loads(state["state"])
    elif hasattr(type(component), "state_dict"):
        component.load_state_dict(copy.deepcopy(state) if isinstance(component, torch.optim.Optimizer) else state)
    else:
        for name, value in state.items():
            if isinstance(getattr(type(component), name, None), property):  # a list of views
                for view, saved in zip(getattr(component, name), value, strict=True):
                    view.copy_(saved)
            else:
                setattr(component, name, value.numpy().copy() if torch.is_tensor(value) else copy.deepcopy(value))


def is_finite(state: Any) -> bool:
    return all(leaf.isfinite().all() for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor))


def write_atomically(path: Path, content: dict[str, Any]) -> None:
    """Write JSON, or a checkpoint if `path` does not end in .json. A failure leaves the old file and nothing else."""
    temporary = path.with_suffix(".tmp")
    try:
        with temporary.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode() + b"\n")
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the OSError of a failed write
        fail(f"cannot write {path}", error.__context__ or error)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def load_file(source: str | Path, scripts: Sequence[str] = SCRIPTS, verify: bool = True) -> Checkpoint:
    """The checkpoint in a file or run directory, memory-mapped and in its own format, if one of `scripts` wrote it.

    Checksums need the whole file to be read. `verify=False` is for a caller that reads the file again with them.
    """
    path = Path(source).expanduser()
    path = path if path.is_file() else path / "checkpoint.pt"
    require(path.is_file(), f"no checkpoint: there is no {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and (damaged := archive.testzip()):  # torch.load verifies no checksum
                raise ValueError(f"{damaged} fails its checksum")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        script, version = checkpoint["script"], checkpoint["format_version"]
    except Exception as error:
        fail(f"{path} is damaged, or is not a checkpoint", error)
    require(version in (1, FORMAT_VERSION), f"{path} is in format {version}; expected at most {FORMAT_VERSION}")
    require(script in scripts, f"{path} is from {script}; expected one from {', '.join(scripts)}")
    return checkpoint


def read_checkpoint(source: str | Path, scripts: Sequence[str] = SCRIPTS, data_dir: str | None = None) -> Checkpoint:
    """A checkpoint in the current format. Migrating one from Housekeep reads `data_dir`, or else the run's own."""
    checkpoint = load_file(source, scripts)
    return migrate_format_1(checkpoint, data_dir) if checkpoint["format_version"] == 1 else checkpoint


def export_agent(checkpoint: Checkpoint) -> Checkpoint:
    """A copy of the parts that acting needs: no replay buffer, optimizer, online network or live episodes."""
    names = ["script", "format_version", "args", "identity", "progress", "scores", "target_network"]
    names += ["caption_encoder", "phrase_encoder", "captioner"]
    agent = {name: checkpoint[name] for name in names if name in checkpoint}
    # An agent is for sharing, so it holds none of the run's directories, server address or team name.
    agent["args"] = {name: value for name, value in checkpoint["args"].items() if name not in NEUTRAL_FLAGS}
    if "achievement_rates" in checkpoint.get("goal_reward", {}):
        agent["goal_reward"] = {"achievement_rates": checkpoint["goal_reward"]["achievement_rates"]}
    return copy.deepcopy(agent)
