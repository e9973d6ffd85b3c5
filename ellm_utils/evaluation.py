"""The evaluation rollout and its video."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import torch
from torch.utils._pytree import tree_map

from ellm_envs.statistics import Record, measure_episodes, summarize_episodes
from ellm_envs.text_panel import add_text_panel
from ellm_utils.explanation import Explanation
from ellm_utils.files import create_atomically

BATCH_SIZE = 100
Info = dict[str, Any]
Envs = Any  # a vector environment of ellm_envs, or a wrapper that forwards its attributes


class Decision(NamedTuple):
    """What a policy makes of a batch of states."""

    q_values: Any  # (num_envs, num_actions)
    captions: list[tuple[str, ...]]
    goals: Any = None  # for each environment, the goals that can still be rewarded
    transition_captions: Any = None  # for each environment, the caption of the last step or None
    matcher: Any = None  # it has `match(goal, caption)`, which is 0 for no match, and the sentence `encoder`
    rewards: Any = None  # of the last step; or a function that maps its goals and its captions to them
    inputs: Any = None  # what the network was given, with which direct fine-tuning can go on


PolicyLoader = Callable[[int], Any]  # num_envs -> a policy, which has `envs` and maps (obs, info) to a Decision


class Step(NamedTuple):
    envs: Any
    info: Info
    decision: Decision
    is_live: np.ndarray  # the environments whose evaluation episode has not ended


def get_world_seeds(seed: int, indices: range, evaluation: bool = False) -> list[int]:
    """Training has the even seeds, and evaluation the odd ones."""
    return [(seed << 33) + 2 * index + evaluation for index in indices]


def remove_final_step(info: Info) -> Info:
    return {key: value for key, value in info.items() if "final_" not in key}


def play_episodes(
    args: Any, load_policy: PolicyLoader, episode_count: int, measure: Callable, observers: Sequence[Callable]
) -> Iterator[Record]:
    """Play each episode to its end, greedily but for a share `args.eval_e` of random actions, and measure it."""
    for first in range(0, episode_count, BATCH_SIZE):
        indices = range(episode_count)[first : first + BATCH_SIZE]
        policy = load_policy(len(indices))
        envs = policy.envs
        rng = np.random.default_rng([args.seed, first])
        obs, info = envs.reset(seed=get_world_seeds(args.seed, indices, evaluation=True))
        is_live, returns = np.ones(len(indices), bool), np.zeros(len(indices))
        while is_live.any():
            # A finished environment shows the policy a live one's state, so that it causes no query to the model.
            rows = np.where(is_live, np.arange(len(indices)), is_live.argmax())
            obs, info = tree_map(lambda array: array[rows], (obs, remove_final_step(info)))  # noqa: B023
            with torch.no_grad():
                decision = policy(obs, info)
            for observe in observers:
                observe(Step(envs, info, decision, is_live))
            actions = decision.q_values.argmax(dim=1).cpu().numpy()
            is_random = rng.random(is_live.sum()) < args.eval_e
            random_actions = rng.integers(envs.single_action_space.n, size=is_live.sum())
            actions[is_live] = np.where(is_random, random_actions, actions[is_live])
            obs, rewards, terminations, truncations, info = envs.step(actions)
            returns += rewards
            for index in (is_live & (terminations | truncations)).nonzero()[0]:
                yield {"reward": returns[index]} | measure(info["final_info"], index)
                is_live[index] = False


def evaluate_policy(
    args: Any,
    load_policy: PolicyLoader,
    directory: Path,
    measure: Callable = measure_episodes,
    observers: Sequence[Callable] = (),
) -> dict[str, Any]:
    """Print and return the means of `args.eval_episodes`. With `args.capture_video`, record one in `directory`."""
    descriptions = set()
    observers = [*observers, lambda step: descriptions.add(step.envs.description)]
    results = summarize_episodes(list(play_episodes(args, load_policy, args.eval_episodes, measure, observers)))
    for name, rate in sorted(results.get("achievement_rates", {}).items(), key=lambda item: -item[1]):
        print(f"{name:20}{rate:6.0%}")
    if "success_rate" in results:
        result = f"Success rate {results['success_rate']:.2f}"
    else:
        result = f"{results['achievements_per_episode']:.2f} achievements per episode"
    print(f"{result} {descriptions.pop()} ({args.eval_episodes} episodes)")
    if args.capture_video:
        record_video(args, load_policy, directory / "video.mp4")
    return results


def compute_success_rate(args: Any, load_policy: PolicyLoader) -> float:
    """A quicker evaluation for use during training, on half of `args.eval_episodes`."""
    records = play_episodes(args, load_policy, (args.eval_episodes + 1) // 2, measure_episodes, ())
    return summarize_episodes(list(records))["success_rate"]


def record_video(args: Any, load_policy: PolicyLoader, path: Path) -> None:
    explanation = None

    def draw_frame(step: Step) -> None:
        nonlocal explanation
        if explanation:
            explanation.update(step.decision)
        else:
            explanation = Explanation(step.decision)
        video.append_data(add_text_panel(step.envs.render()[0], explanation.describe()))

    with create_atomically(path) as temporary:
        with imageio.get_writer(temporary, fps=8, ffmpeg_log_level="quiet") as video:
            list(play_episodes(args, load_policy, 1, measure_episodes, [draw_frame]))
        imageio_ffmpeg.count_frames_and_secs(temporary)  # raises if the file is incomplete; the writer does not
