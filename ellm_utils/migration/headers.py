"""The settings and identity in a config.json, summary.json, results.json or checkpoint. This module needs no torch."""

import re
from pathlib import Path
from typing import Any

from ellm_utils.identity import CONTENT_PREFIX, compute_digest

Header = dict[str, Any]
UNKNOWN_CODE = "format-1"  # which recorded no hash
# The hashes of each script's released versions, the last of which is today's. Today's script loads their agents.
RELEASED_SCRIPTS = {
    "ellm_dqn_crafter": "50578031 b2069238",
    "ellm_dqn_housekeep": "18a0a45c 1e306082",
    "finetune_guided": "5136b156 0b85827c ad88a4bf",
    "rnd_dqn": "5d4b5066 d1d47317 929a1072",
    "apt_dqn": "9bc7c1ce b70b88cd 5b29ade8",
    "noveld_dqn": "2fa9d95c 5f3afc26 ccb45701",
    "ellm_learned_captioner": "d3ee7c5f 9629019d",
    "ellm_paper_dqn": "4c9e98e3",
    "ellm_goal_renewal": "50578031 7e03dfa9",
    "ellm_blind_spots": "50578031 74947c5f",
}
OPERATIONAL_FLAGS = """run_dir resume device threads capture_video checkpoint_seconds cache_dir data_dir llm_budget
    llm_base_url goals_file checkpoint track wandb_project_name wandb_entity""".split()
# Flags that came after format 1, at the values that keep its runs as they were.
FLAGS_OF_FORMAT_1: Header = dict(double_q=True, rare_share=0.0, stock_reward=0.0, renewal=0.0, stall_steps=0)
FLAGS_OF_FORMAT_1 |= dict.fromkeys("progress_reward visit_reward sight_reward".split(), 0)
FLAGS_OF_FORMAT_1 |= dict.fromkeys("pose_input memory transition_input aim_after_change".split(), False)


def is_released_script(name: str, script_hash: str) -> bool:
    return name in RELEASED_SCRIPTS and script_hash in (*RELEASED_SCRIPTS[name].split(), UNKNOWN_CODE)


def get_env_name(args: dict[str, Any]) -> str:
    is_housekeep = args["task"] == "rearrange" if "task" in args else "scene" in args and "rules" not in args
    return args.get("env", "housekeep" if is_housekeep else "crafter")


def replace_home_path(settings: dict[str, Any], world: str) -> dict[str, Any]:
    """A home's file was known by its path. The world's digest is that of its content."""
    is_file = world and (settings.get("scene") or "").lower().endswith(".toml")
    return settings | {"scene": CONTENT_PREFIX + world} if is_file else settings


def migrate_header(old: Header) -> Header:
    if "settings" in old:
        return old
    args = old["args"]
    identity = old.get("identity") or {"code": [UNKNOWN_CODE], "world": "", "goals": "", "guide": None}
    if identity["code"] == [UNKNOWN_CODE]:
        args = FLAGS_OF_FORMAT_1 | ({"grounding_threshold": 1.0} if "ask" in args else {}) | args
    script = Path(old.get("script_file") or old.get("script", "ellm_dqn_crafter")).stem
    if script == "ellm_dqn_crafter" and (args.get("renewal") or args.get("aim_after_change")):
        script = "ellm_goal_renewal"
    elif script == "ellm_dqn_crafter" and args.get("blind_spot_reward"):
        script = "ellm_blind_spots"
    settings = {name: value for name, value in args.items() if name not in OPERATIONAL_FLAGS}
    if args.get("checkpoint") and "identity" not in old:  # its guide is known by the end of its path, less the seed
        path_end = "/".join(Path(args["checkpoint"]).parts[-3:])
        settings["checkpoint"] = re.sub(rf"(?<!\d){args['seed']}(?!\d)", "N", path_end)
    return old | {
        "script": script,
        "script_hash": identity["code"][-1],
        "env": get_env_name(args),
        "args": args,
        "settings": replace_home_path(settings, identity["world"]),
        "identity": identity,
    }


def migrate_summary(summary: Header, config: Header, scores: dict) -> Header:
    """Format 1 kept a result's script and settings only in config.json, and its goals only in goals.json."""
    if "args" in summary:
        return migrate_header(summary)
    summary = migrate_header({key: config[key] for key in ("script", "args") if key in config} | summary)
    if summary["args"].get("ask") != "generate" and scores:
        summary["identity"]["goals"] = compute_digest(scores)
    return summary


def migrate_result(result: Header) -> Header:
    """One run of a results.json. Those of format 1 runs have no identity, and lack the later flags."""
    if result.get("identity"):
        return result | {"settings": replace_home_path(result["settings"], result["identity"]["world"])}
    header = migrate_header({"script": result["settings"]["script"], "args": result["settings"], "identity": None})
    return result | {"settings": header["args"], "identity": header["identity"]}
