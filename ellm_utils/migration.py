"""Checkpoints of format 1, as those of the current format.

Their text features were a linear map of the embeddings that was not stored, so it is computed again. Their live
episodes are seeds and actions, which `replay_live_episodes` plays to recover the simulator and per-episode state.
"""

import re
import sys
from typing import Any

import numpy as np
import torch

from ellm_envs.crafter_names import PHRASES, SUBJECTS
from ellm_envs.frames import PIXEL_SUBSAMPLE_INDICES
from ellm_envs.housekeep.env import HousekeepVectorEnv
from ellm_envs.housekeep.physics import SYMBOLIC_SIZE
from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error
from ellm_utils.identity import FLAGS_OF_FORMAT_1, UNKNOWN_CODE, compute_digest, describe_guide, get_env_name

TEXT_SIZE = 48
TEMPLATES = dict(visible="You see {}.", target="You face {}.", carried="You have {}.", feelings="You feel {}.")
BONUS_RENAMES = {r"(error\.)?seen\.": "input_statistics.", r"(spread|paid)\.": "reward_statistics.", r"error\.": ""}


def compute_whitening(encoder: SentenceEncoder, vocabulary: Any) -> dict[str, torch.Tensor]:
    """The projection that maps each embedding to its row of the left singular vectors, at a mean norm of 1."""
    left, singular_values, right = np.linalg.svd(encoder.embed(vocabulary).astype(np.float64), full_matrices=False)
    projection = (right.T / singular_values)[:, :TEXT_SIZE] / np.linalg.norm(left[:, :TEXT_SIZE], axis=1).mean()
    return {"projection": torch.tensor(np.pad(projection, [(0, 0), (0, TEXT_SIZE - projection.shape[1])])).float()}


@exit_on_error(ValueError)
def compute_projections(args: dict[str, Any], data_dir: str | None) -> dict[str, Any]:
    subjects, phrases = SUBJECTS, PHRASES
    if get_env_name(args) == "housekeep":
        envs = HousekeepVectorEnv(
            1, args["scene"], args["episode"], data_dir or args["data_dir"], episodes=args["episodes"]
        )
        subjects = {**envs.subjects}
        forms = ["pick up {}", *(f"place {{}} on {place}" for place in envs.places)]
        phrases = tuple(form.replace("{}", name, 1) for name in envs.objects for form in forms)
    facts = [TEMPLATES[kind].format(name) for kind, names in subjects.items() for name in names]
    encoder = SentenceEncoder(args["encoder"], cache_dir=None)
    return {"caption_encoder": compute_whitening(encoder, facts), "phrase_encoder": compute_whitening(encoder, phrases)}


def split_replay(replay: torch.Tensor, args: dict[str, Any]) -> list[torch.Tensor]:
    """The columns of a replay buffer that was stored as the bytes of records."""
    symbolic_size = SYMBOLIC_SIZE if get_env_name(args) == "housekeep" else 80
    obs_size = len(PIXEL_SUBSAMPLE_INDICES) if args["obs"] == "pixels" else symbolic_size
    fields = [("obs", "u1", obs_size), ("text", "f2", 2 * TEXT_SIZE), ("action", "u1"), ("reward", "f4")]
    record = np.dtype([*fields, ("terminated", "?"), ("truncated", "?")], align=True)
    rows = replay.numpy().reshape(-1).view(record)
    return [torch.from_numpy(rows[name].copy()) for name in record.names or ()]


def convert_bonuses(old: dict[str, Any]) -> dict[str, Any]:
    """A baseline's bonus networks. The vectors of the codes were drawn again on every start."""
    state = {}
    for name, tensor in old["bonuses"].items():
        for pattern, replacement in BONUS_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        state[f"bonuses.{name}"] = tensor
    generator = torch.Generator().manual_seed(old["args"]["seed"] + 2**32)
    code_count = len(old["q_network"].get("cell.weight", []))  # none with pixels
    return state | {"code_vectors": torch.randn(code_count, 8, generator=generator)}


def build_header(
    script: str, args: dict[str, Any], world: str, scores: Any, progress: dict[str, Any]
) -> dict[str, Any]:
    goals = compute_digest(scores) if scores and args.get("ask") != "generate" else ""
    return {
        "script": script,
        "format_version": 2,
        "args": FLAGS_OF_FORMAT_1 | args,
        "identity": {"code": [UNKNOWN_CODE], "world": world[:16], "goals": goals, "guide": None},
        "progress": {
            "global_step": progress["step"],
            "seconds": progress["seconds"],
            "log_bytes": progress["log_bytes"],
        },
    }


def migrate_format_1(old: dict[str, Any], data_dir: str | None) -> dict[str, Any]:
    args, progress, projections = old["args"], old["progress"], compute_projections(old["args"], data_dir)
    new = build_header(old["script"], args, old.get("world", ""), old.get("scores"), progress) | projections
    new |= {
        name: old[name] for name in ("q_network", "target_network", "optimizer", "scores", "captioner") if name in old
    }
    new["replay_buffer"] = {"step_count": progress["step"], "filled_columns": split_replay(old["replay"], args)}
    new["rng"] = {"state": old["rng"]}
    new["explorer"] = dict(zip(("repeated_moves", "remaining_steps"), torch.tensor(old["walks"]), strict=True))
    new["live_episodes"] = old["games"]
    new["statistics"] = {
        "episode_count": progress["episodes"],
        "intrinsic_returns": torch.tensor(old["returns"]).double(),
    }
    if "unlocked" in progress:
        new["statistics"]["unlock_counts"] = torch.tensor(progress["unlocked"]).double()
    if "rates" in progress:
        new["goal_reward"] = {"achievement_rates": torch.tensor(progress["rates"], dtype=torch.float64)}
    if "llm_queries" in old:
        new |= {"llm": {"query_count": old["llm_queries"]}, "audit": {"counts": progress.get("goals", {})}}
    if "bonuses" in old:
        new |= {"intrinsic_reward": convert_bonuses(old), "bonus_optimizer": old["bonus_optimizer"]}
    if "pretrained" in old:
        new["task_progress"] = {"first_reward_step": progress["first_reward"], "evaluations": progress["evaluations"]}
        new["guide"] = {}
    if guide := old.get("pretrained"):  # its script and step count were not stored
        header = build_header("", guide["args"], guide["world"], None, {"step": None, "seconds": 0, "log_bytes": 0})
        new["guide"] = header | projections | {"target_network": guide["weights"]}
        new["identity"]["guide"] = describe_guide(new["guide"])
    return new


def replay_live_episodes(
    args: Any, envs: Any, components: dict[str, Any], episodes: list[tuple[int, list[int]]]
) -> None:
    """Play the episodes so that they end together, and update the components that remember them."""
    script, statistics = sys.modules[type(args).__module__], components["statistics"]
    goal_reward: Any = components.get("goal_reward")
    visits = components.get("visits")
    rates = np.copy(getattr(goal_reward, "achievement_rates", 0))
    lengths = np.array([len(actions) for _, actions in episodes])
    for remaining in range(lengths.max(), -1, -1):
        starts = lengths == remaining
        obs, info = envs.reset(seed=[seed for seed, _ in episodes], options={"reset_mask": starts})
        statistics.returns[starts] = 0
        if goal_reward:
            goal_reward.end_episodes(starts)
        if remaining == 0:
            break
        actions = [actions[-remaining] if len(actions) >= remaining else 0 for _, actions in episodes]
        _, rewards, _, _, next_info = envs.step(np.array(actions))
        statistics.returns += rewards
        final_info = next_info["final_info"]
        if visits:
            inputs = script.build_inputs(args, envs, components["caption_encoder"], obs, info)
            visits.record(info, components["intrinsic_reward"].encode(*inputs)[1])
        elif hasattr(goal_reward, "mark_achieved"):
            is_noisy = hasattr(args, "false_negatives")
            arguments = (args, final_info, components["rng"]) if is_noisy else (final_info,)
            goal_reward.mark_achieved(script.caption_transitions(*arguments), final_info)
        elif goal_reward:
            transition_captions = script.caption_transitions(final_info, goal_reward.phrases)
            goal_reward.suggest_goals(info)
            goal_reward.compute_rewards(transition_captions, final_info)
    statistics.lengths[:] = lengths
    if rates.ndim:
        goal_reward.achievement_rates = rates
