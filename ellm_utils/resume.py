"""Finding a run to resume, and checking that it may go on with this script and these flags."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ellm_utils.checkpoint import Checkpoint, read_checkpoint
from ellm_utils.cli import format_flag, parse_flags, require
from ellm_utils.flags import Role, list_flags
from ellm_utils.identity import get_settings, list_changed_settings
from ellm_utils.migration.headers import RELEASED_SCRIPTS, migrate_header


def get_script_path(args_type: type) -> Path:
    """The file that defines `args_type`. A run keeps a copy of it, and tools load the agent with it."""
    path = getattr(sys.modules[args_type.__module__], "__file__", "")
    require(path, "the script must be a file: in a notebook, start its cell with %%writefile my_ellm.py, and %run that")
    return Path(path)


def parse_args(args_type: Any, get_defaults: Callable[[Any], dict] | None = None, argv: list[str] | None = None) -> Any:
    """Omitted flags take the values of the run that --resume --run-dir names, or else those of `get_defaults(args)`."""
    get_script_path(args_type)
    args = parse_flags(args_type, argv, {})
    if args.resume and args.run_dir:
        defaults = read_checkpoint(args.run_dir, vars(args), verify=False)["args"]
        defaults |= dict.fromkeys(list_flags(args_type, Role.INPUT_FILE))
    else:
        defaults = get_defaults(args) if get_defaults else {}
    return parse_flags(args_type, argv, defaults)


def find_run(args: Any, prefix: str, script: str, code: str) -> Path:
    """The run under runs/ that this command started: preferably with this code and length, and then the latest."""
    input_flags = list_flags(type(args), Role.INPUT_FILE)
    candidates = []
    for path in Path("runs").glob(f"{prefix}*/config.json"):
        config = migrate_header(json.loads(path.read_bytes()))
        has_same_inputs = all(config["args"].get(name) == getattr(args, name) for name in input_flags)
        if config["script"] == script and has_same_inputs and not list_changed_settings(args, config["settings"]):
            has_same_code = config["identity"]["code"][-1] == code
            has_same_length = config["args"]["total_timesteps"] == args.total_timesteps
            start_time = path.parent.name.rpartition("_")[2]
            candidates.append((has_same_code, has_same_length, start_time, path.parent))
    require(candidates, "no run in runs/ has these settings; give --run-dir")
    return max(candidates)[-1]


def check_resumable(args: Any, header: dict[str, Any], saved: Checkpoint, directory: Path) -> None:
    """Exit if the `saved` run cannot go on under `header`, and say what has changed if it can."""
    prefix = f"cannot resume {directory}"
    require("statistics" in saved, f"{prefix}: it holds an exported agent")
    # A user's copy may take over a run, but one of ours never stands in for another script.
    script = migrate_header(json.loads((directory / "config.json").read_bytes()))["script"]
    is_same_script = header["script"] == script or header["script_hash"] == saved["script_hash"]
    require(is_same_script or header["script"] not in RELEASED_SCRIPTS, f"{prefix} with this script: run {script}.py")

    old, new = vars(type(args)()) | saved["settings"], get_settings(args)
    changes = [f"{format_flag(name)} was {old[name]}, not {new[name]}" for name in list_changed_settings(args, old)]
    require(not changes, f"{prefix} with other settings: {'; '.join(changes)}")
    removed = [format_flag(name) for name, value in saved["settings"].items() if value and name not in vars(args)]
    removed += [saved["removed_feature"]] if "removed_feature" in saved else []
    if removed:
        print(f"The run goes on without {', '.join(removed)}, which this script lacks.", file=sys.stderr)
