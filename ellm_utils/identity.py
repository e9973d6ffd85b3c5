"""Digests that tell runs apart by their content, and not by their paths."""

import ast
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

# Flags that do not change what a run learns or measures. For paths, the identity holds a digest of the content.
NEUTRAL_FLAGS = {"run_dir", "resume", "device", "threads", "capture_video", "checkpoint_seconds", "cache_dir"}
NEUTRAL_FLAGS |= {"data_dir", "llm_budget", "llm_base_url", "goals_file", "checkpoint"}
NEUTRAL_FLAGS |= {"track", "wandb_project_name", "wandb_entity"}
RESUMABLE_FLAGS = NEUTRAL_FLAGS - {"checkpoint"} | {"total_timesteps", "eval_episodes", "eval_e"}
UNKNOWN_CODE = "format-1"  # which recorded no hash
# Flags that it lacked, at the values that keep its runs as they were.
FLAGS_OF_FORMAT_1: dict[str, Any] = {"grounding_threshold": 1.0, "double_q": True, "rare_share": 0.0}
FLAGS_OF_FORMAT_1 |= {"stock_reward": 0.0, "renewal": 0.0}
FLAGS_OF_FORMAT_1 |= dict.fromkeys(["pose_input", "memory", "transition_input", "aim_after_change"], False)
FLAGS_OF_FORMAT_1 |= dict.fromkeys(["progress_reward", "visit_reward", "sight_reward", "stall_steps"], 0)
SHARED_MODULES = ("vector", "frames", "odometry", "tasks")  # of ellm_envs; they shape the runs of both simulators
SIMULATOR_DIRECTORY = Path(__file__).parents[1] / "ellm_envs"


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def describe_syntax(node: Any) -> Any:
    """A syntax tree as lists, without docstrings and without the empty fields in which Python versions differ."""
    if isinstance(node, list):
        is_docstring = [isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in node]
        return [describe_syntax(item) for item, is_skipped in zip(node, is_docstring, strict=True) if not is_skipped]
    if isinstance(node, ast.JoinedStr):  # some versions add empty parts to an f-string
        return describe_syntax([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = {name: describe_syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return repr(node)


@functools.cache
def hash_sources(*sources: bytes) -> str:
    return compute_digest([describe_syntax(ast.parse(source)) for source in sources])[:8]


def hash_code(script: Path, env_name: str) -> str:
    """A digest of the script and of the modules of the simulator `env_name`."""
    simulator = sorted(path for name in (env_name, *SHARED_MODULES) for path in SIMULATOR_DIRECTORY.glob(f"{name}*.py"))
    return hash_sources(*(path.read_bytes() for path in (script, *simulator)))


def list_code_hashes(script: Path) -> list[str]:
    """The script's digest with either simulator."""
    return [hash_code(script, env_name) for env_name in ("crafter", "housekeep")]


def get_env_name(args: dict[str, Any]) -> str:
    is_housekeep = args["task"] == "rearrange" if "task" in args else "rules" not in args
    return args.get("env", "housekeep" if is_housekeep else "crafter")


def describe_guide(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A pretrained agent's identity, which all seeds of one method share."""
    ignored = RESUMABLE_FLAGS | {"seed", "exp_name", "scene"}  # the world's digest stands for the scene
    settings = {name: value for name, value in checkpoint["args"].items() if name not in ignored}
    description = {"script": checkpoint["script"], "steps": checkpoint["progress"]["global_step"]}
    return description | checkpoint["identity"] | {"settings": compute_digest(settings)}
