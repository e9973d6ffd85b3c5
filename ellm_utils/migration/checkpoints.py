"""Checkpoints and exported agents of formats 1 and 2. Each function takes data and returns data."""

import random
import re
from typing import Any

import numpy as np
import torch

from ellm_envs.crafter_names import PHRASES, SUBJECTS
from ellm_envs.frames import TILE_PIXELS
from ellm_envs.housekeep.env import HousekeepVectorEnv
from ellm_envs.housekeep.physics import SYMBOLIC_SIZE
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error
from ellm_utils.identity import compute_digest, describe_guide
from ellm_utils.migration.headers import UNKNOWN_CODE, get_env_name, migrate_header
from ellm_utils.state import PartialState

Data = dict[str, Any]
FORMAT_VERSION = 3
TEXT_SIZE = 48
TEMPLATES = dict(visible="You see {}.", target="You face {}.", carried="You have {}.", feelings="You feel {}.")
COLUMN_NAMES = "obs text action reward terminated truncated".split()
AGENT_KEYS = "scores achievement_rates caption_encoder phrase_encoder target_network captioner guide".split()
BONUS_RENAMES = {r"(error\.)?seen\.": "input_statistics.", r"(spread|paid)\.": "reward_statistics.", r"error\.": ""}


def migrate_checkpoint(checkpoint: Data, flags: Data) -> Data:
    """`flags` are those of the command that reads the checkpoint. Format 1 needs Housekeep's data from them."""
    if checkpoint["format_version"] == 1:
        checkpoint = migrate_format_1(checkpoint, flags.get("data_dir"))
    return migrate_format_2(checkpoint) if checkpoint["format_version"] == 2 else checkpoint


def rename_keys(state: Data, renames: dict[str, str]) -> Data:
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, name): value for name, value in state.items()}
    return state


def remove_contrastive_loss(old: Data) -> Data:
    """APT's bonuses keep their encoders, with Adam's state for them. Their inverse and forward models start new."""
    encoder_size, old_size, new_size = 8, 14, 21  # the parameter tensors of one bonus, of which the encoder's lead
    optimizer = old["bonus_optimizer"]
    (group,) = optimizer["param_groups"]
    states = {
        index // old_size * new_size + index % old_size: state
        for index, state in optimizer["state"].items()
        if index % old_size < encoder_size
    }
    group = group | {"params": list(range(len(group["params"]) // old_size * new_size))}
    weights = {name: value for name, value in old["intrinsic_reward"].items() if ".projection." not in name}
    return {
        "intrinsic_reward": PartialState(weights),
        "bonus_optimizer": {"state": states, "param_groups": [group]},
        "removed_feature": "APT's contrastive loss",
    }


def migrate_format_2(old: Data) -> Data:
    """Live episodes go on, but the goals that they have achieved can be rewarded once more."""
    args, step = old["args"], old["progress"]["global_step"]
    new: Data = migrate_header(old) | {"format_version": 3, "progress": old["progress"] | {"start_time": ""}}
    first_update = max(args["learning_starts"], args["num_envs"] * args["n_step"])
    new["is_trained"] = bool(old["optimizer"]["state"]) if "optimizer" in old else step is None or step > first_update
    for name in new.keys() & {"q_network", "target_network"}:
        new[name] = rename_keys(new[name], {"^cell": "encoder.cell"})
    if "captioner" in new:
        new["captioner"] = rename_keys(new["captioner"], {"verdict": "transition_head"})
    if new.get("guide"):
        new["guide"] = migrate_format_2(new["guide"])
    if "search_reward" in new:
        new["visit_bonus"] = new["search_reward"]
    if "visits" in new:
        new["visited"] = new["visits"]["visited"]
    if "bonuses.0.projection.0.weight" in new.get("intrinsic_reward", ()):
        new |= remove_contrastive_loss(new)
    if "task" in args:  # the game's subgoals replaced a pretrained agent's own goals
        for key in "args", "settings":
            new[key] = new[key] | {"own_goals": args["task"] != "game"}
    if "envs" in new:
        new["envs"] = new["envs"] | new.pop("task", {})

    if args.get("shuffle_scores"):  # the permutation was applied on every start
        substitutes = dict(zip(PHRASES, random.Random(args["seed"]).sample(PHRASES, len(PHRASES)), strict=True))
        new["scores"] = {
            situation: {substitutes.get(goal, goal): score for goal, score in goals.items()}
            for situation, goals in old["scores"].items()
        }
    if (rates := new.pop("goal_reward", {}).get("achievement_rates")) is not None:
        new["achievement_rates"] = {goal: 1.0 for goals in new["scores"].values() for goal in goals}
        new["achievement_rates"].update(zip(PHRASES, rates.tolist(), strict=False))
    return new | {"agent_keys": [name for name in AGENT_KEYS if name in new]}


# Format 1. Its text features were a linear map of the embeddings that was not stored, so it is computed again.


def compute_whitening(encoder: SentenceEncoder, vocabulary: Any) -> Data:
    """The projection that maps each embedding to its row of the left singular vectors, at a mean norm of 1."""
    left, singular_values, right = np.linalg.svd(encoder.embed(vocabulary).astype(np.float64), full_matrices=False)
    projection = (right.T / singular_values)[:, :TEXT_SIZE] / np.linalg.norm(left[:, :TEXT_SIZE], axis=1).mean()
    return {"projection": torch.tensor(np.pad(projection, [(0, 0), (0, TEXT_SIZE - projection.shape[1])])).float()}


@exit_on_error(ValueError)
def compute_projections(args: Data, data_dir: str | None) -> Data:
    subjects, phrases = SUBJECTS, PHRASES
    if get_env_name(args) == "housekeep":
        data_dir = data_dir or args["data_dir"]
        envs = HousekeepVectorEnv(1, args["scene"], args["episode"], data_dir, episodes=args["episodes"])
        subjects = {**envs.subjects}
        forms = ["pick up {}", *(f"place {{}} on {place}" for place in envs.places)]
        phrases = tuple(form.replace("{}", name, 1) for name in envs.objects for form in forms)
    facts = [TEMPLATES[kind].format(name) for kind, names in subjects.items() for name in names]
    encoder = SentenceEncoder(args["encoder"], cache_dir=None)
    return {"caption_encoder": compute_whitening(encoder, facts), "phrase_encoder": compute_whitening(encoder, phrases)}


def split_replay(replay: torch.Tensor, args: Data, step: int) -> list[torch.Tensor]:
    """The columns of a buffer of records. The simulator's state was not stored, so live episodes are truncated."""
    symbolic_size = SYMBOLIC_SIZE if get_env_name(args) == "housekeep" else 80
    obs_size = TILE_PIXELS.size if args["obs"] == "pixels" else symbolic_size
    formats = [("u1", obs_size), ("f2", 2 * TEXT_SIZE), "u1", "f4", "?", "?"]
    rows = replay.numpy().reshape(-1).view(np.dtype({"names": COLUMN_NAMES, "formats": formats}, align=True))
    columns = {name: rows[name].copy() for name in COLUMN_NAMES}
    if step:
        last_rows = np.arange(step - args["num_envs"], step) % len(rows)
        columns["truncated"][last_rows] = ~columns["terminated"][last_rows]
    return list(map(torch.from_numpy, columns.values()))


def build_header(script: str, args: Data, world: str, scores: Any, progress: Data) -> Data:
    goals = compute_digest(scores) if scores and args.get("ask") != "generate" else ""
    return {
        "script": script,
        "format_version": 2,
        "args": args,
        "identity": {"code": [UNKNOWN_CODE], "world": world[:16], "goals": goals, "guide": None},
        "progress": rename_keys(progress, {"^step$": "global_step"}),
    }


def migrate_format_1(old: Data, data_dir: str | None) -> Data:
    args, progress, projections = old["args"], old["progress"], compute_projections(old["args"], data_dir)
    counters = {name: progress[name] for name in ("step", "seconds", "log_bytes")}
    new = build_header(old["script"], args, old.get("world", ""), old.get("scores"), counters) | projections
    unchanged_keys = {"q_network", "target_network", "optimizer", "bonus_optimizer", "scores", "captioner"}
    new |= {name: old[name] for name in old.keys() & unchanged_keys}
    new["replay_buffer"] = {
        "step_count": progress["step"],
        "filled_columns": split_replay(old["replay"], args, progress["step"]),
    }
    new["rng"] = {"state": old["rng"]}
    new["statistics"] = {"episode_count": progress["episodes"]}
    if "unlocked" in progress:
        new["statistics"]["unlock_counts"] = torch.tensor(progress["unlocked"]).double()
    if "rates" in progress:
        new["goal_reward"] = {"achievement_rates": np.array(progress["rates"])}
    if "llm_queries" in old:
        new |= {"llm": {"query_count": old["llm_queries"]}, "audit": {"counts": progress.get("goals", {})}}
    if "bonuses" in old:  # the vectors of the codes were drawn again on every start
        generator = torch.Generator().manual_seed(args["seed"] + 2**32)
        code_vectors = torch.randn(len(old["q_network"].get("cell.weight", [])), 8, generator=generator)
        bonuses = rename_keys(old["bonuses"], BONUS_RENAMES | {"^": "bonuses."})
        new["intrinsic_reward"] = bonuses | {"code_vectors": code_vectors}
    if "pretrained" in old:
        new["task_progress"] = {"first_reward_step": progress["first_reward"], "evaluations": progress["evaluations"]}
    if guide := old.get("pretrained"):  # its script, steps and goals were not stored; all baselines act alike
        script = f"ellm_dqn_{get_env_name(args)}" if "goals" in guide["args"] else "rnd_dqn"
        header = build_header(script, guide["args"] | {"goals": "oracle"}, guide["world"], None, {"step": None})
        new["guide"] = header | projections | {"target_network": guide["weights"]}
        new["identity"]["guide"] = describe_guide(migrate_format_2(new["guide"]))
    return new
