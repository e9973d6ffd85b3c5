"""Checkpoint files: a dict with the state of each component, beside the run's settings and identity."""

import copy
import zipfile
from pathlib import Path
from typing import Any

import torch

from ellm_utils.cli import fail, require
from ellm_utils.files import create_atomically
from ellm_utils.migration.checkpoints import FORMAT_VERSION, migrate_checkpoint

Checkpoint = dict[str, Any]
HEADER_KEYS = "format_version script script_hash env settings identity progress is_trained agent_keys".split()


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with create_atomically(path) as temporary, temporary.open("wb") as file:
        torch.save(checkpoint, file)


def read_checkpoint(source: str | Path, flags: dict[str, Any] | None = None, verify: bool = True) -> Checkpoint:
    """The checkpoint in a file or run directory, memory-mapped and migrated with the reading command's `flags`.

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
        version = int(checkpoint["format_version"])
    except Exception as error:
        fail(f"{path} is damaged, or is not a checkpoint", error)
    require(version <= FORMAT_VERSION, f"{path} is in format {version}; expected at most {FORMAT_VERSION}")
    return migrate_checkpoint(checkpoint, flags or {})


def export_agent(checkpoint: Checkpoint) -> Checkpoint:
    """A copy of the parts that acting needs. It is for sharing, so it has no operational flag and no directory."""
    agent = {name: checkpoint[name] for name in HEADER_KEYS + checkpoint["agent_keys"]}
    for key in "args", "settings":
        agent[key] = {name: remove_directory(checkpoint[key][name]) for name in checkpoint["settings"]}
    return copy.deepcopy(agent)


def remove_directory(value: Any) -> Any:
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value
