"""ELLM's reward as a Gymnasium wrapper, with MiniGrid and Stable-Baselines3's PPO. Copy it for your own environment.

The agent must fetch a key, unlock a door, and walk to the goal behind it. Only that is rewarded by the task. A language
model is asked what to do about each thing in view, and the agent also earns a reward for doing that.

    python examples/ellm_ppo_minigrid.py --seed 1
    python examples/ellm_ppo_minigrid.py --seed 1 --goals none
    python examples/ellm_ppo_minigrid.py --seed 1 --env-id MiniGrid-Unlock-v0 --capture-video
"""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import torch
import tyro
from minigrid.core.actions import Actions
from minigrid.core.constants import IDX_TO_OBJECT, OBJECT_TO_IDX, STATE_TO_IDX
from stable_baselines3 import PPO
from stable_baselines3.common import logger
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from ellm_utils.cache import SentenceEncoder
from ellm_utils.cli import exit_on_error, require, require_defaults, validate_args
from ellm_utils.files import write_json
from ellm_utils.flags import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from ellm_utils.language_model import LanguageModel
from ellm_wrapper import EllmReward, GoalSource


@dataclasses.dataclass
class Args:
    """Train PPO on a sparse-reward MiniGrid task, with ELLM's reward added to the task's own."""

    goals: Literal["llm", "novelty", "none"] = "llm"  # what is added: ELLM's reward, 1 for every new caption, or 0
    llm: str = "HuggingFaceTB/SmolLM2-360M-Instruct"  # a model's name or directory, or its name on the server
    llm_base_url: str | None = None  # ask this OpenAI-compatible server; the key is read from OPENAI_API_KEY
    llm_budget: NonNegativeInt = 100  # most uncached queries; each distinct sentence of a caption takes one
    goals_file: str | None = None  # read the goals from this goals.json, and load no language model
    encoder: str = "sentence-transformers/paraphrase-MiniLM-L3-v2"  # the sentence encoder's name or directory
    threshold: Fraction = 0.7  # a transition's caption matches a goal only if their cosine is at least this
    word_threshold: Fraction = 0.6  # and only if it covers each word of the goal this well (0: off)
    reward_scale: NonNegativeFloat = 0.5  # the added reward is multiplied by this
    horizon: PositiveInt = 1000  # after an episode of fewer steps, the added reward shrinks in proportion (1: off)
    cache_dir: str = "~/.cache/ellm"  # where the models' answers are kept between runs

    env_id: str = "MiniGrid-DoorKey-8x8-v0"  # the task
    total_timesteps: PositiveInt = 100_000  # environment steps, rounded up to whole rollouts
    num_envs: PositiveInt = 16  # environments that are stepped together
    learning_rate: PositiveFloat = 1e-3  # Adam's step size
    seed: NonNegativeInt = 1  # seed of the layouts and of PPO
    eval_episodes: PositiveInt = 100  # episodes of the final evaluation
    capture_video: bool = False  # record an evaluation episode as video.mp4
    exp_name: str | None = None  # names the run directory
    run_dir: str | None = None  # directory for this run's files (default: a new one under runs/)
    device: str = "cpu"  # cpu, cuda or cuda:N


# The environment: two captioners and a prompt. Its examples name nothing from MiniGrid.

PROMPT = """You advise a player of an adventure game. Reply with two short things to do, one per line.

You see an apple.
- pick up the apple
- eat the apple

You carry a lamp.
- light the lamp
- put down the lamp

You see a sleeping guard.
- sneak past the guard
- wake the guard"""
DOOR_STATES = {index: name for name, index in STATE_TO_IDX.items()}
BACKGROUND = {"unseen", "empty", "wall", "floor"}


def locate_agent(obs: dict[str, Any]) -> tuple[int, int]:
    """The agent's cell, which shows what it carries. It is at the bottom centre of a view of any size."""
    if OBJECT_TO_IDX["agent"] in obs["image"][:, :, 0]:
        raise ValueError("the captions need the agent's own view; put FullyObsWrapper outside EllmReward")
    size = len(obs["image"])
    return size // 2, size - 1


def caption_state(obs: dict[str, Any]) -> list[str]:
    """Colours are left out, which keeps the sentences few."""
    agent_cell = locate_agent(obs)
    sentences = set()
    for x, y in np.argwhere(obs["image"][:, :, 0] > OBJECT_TO_IDX["floor"]).tolist():
        kind, _, state = obs["image"][x, y].tolist()
        name = f"{DOOR_STATES[state]} door" if kind == OBJECT_TO_IDX["door"] else IDX_TO_OBJECT[kind]
        article = "an" if name[0] in "aeiou" else "a"
        verb = "carry" if (x, y) == agent_cell else "see"
        sentences.add(f"You {verb} {article} {name}.")
    return sorted(sentences)


def caption_transition(obs: dict[str, Any], action: int, next_obs: dict[str, Any]) -> str | None:
    """Every change that the agent can cause has a caption, useful or not."""
    x, y = locate_agent(obs)
    held, next_held = (IDX_TO_OBJECT[view["image"][x, y, 0]] for view in (obs, next_obs))
    front, next_front = (view["image"][x, y - 1].tolist() for view in (obs, next_obs))
    name = IDX_TO_OBJECT[front[0]]
    if held != next_held:
        return f"pick up the {next_held}" if held in BACKGROUND else f"drop the {held}"
    if action == Actions.toggle and front != next_front:
        verbs = {"locked": "unlock", "closed": "open", "open": "close"}
        return f"{verbs[DOOR_STATES[front[2]]]} the door" if name == "door" else f"open the {name}"
    if action == Actions.forward and name in ("goal", "lava"):
        return f"walk to the {name}"
    if action == Actions.forward and name == "door" and DOOR_STATES[front[2]] == "open":
        return "walk through the door"
    return None


CELL_FEATURES = np.eye(len(IDX_TO_OBJECT) + 2, dtype=np.float32)[:, 2:]  # unseen and empty cells are all zeros


def encode_view(obs: dict[str, Any]) -> np.ndarray:
    """One-hot cells for PPO, in which closed and locked doors are kinds of their own."""
    kinds, states = obs["image"][:, :, 0], obs["image"][:, :, 2]
    return CELL_FEATURES[np.where(states > 0, len(IDX_TO_OBJECT) - 1 + states, kinds)].ravel()


def make_env(args: Args, add_reward: Callable[[gym.Env], gym.Env] | None = None) -> gym.Env:
    env = gym.make(args.env_id, render_mode="rgb_array")
    require(hasattr(env.unwrapped, "agent_view_size"), f"--env-id {args.env_id} is not a MiniGrid environment")
    space = gym.spaces.Box(0, 1, encode_view(env.reset()[0]).shape)
    return gym.wrappers.TransformObservation(add_reward(env) if add_reward else env, encode_view, space)


# Training and evaluation


def evaluate_agent(args: Args, model: PPO) -> float:
    """The share of episodes with a positive task reward. The seeds are beyond any that training gets."""
    factories: list[Any] = [lambda: gym.wrappers.ClipReward(make_env(args), min_reward=0)]
    envs = VecMonitor(DummyVecEnv(factories * min(args.eval_episodes, 100)))
    envs.seed(2**40 + args.seed * envs.num_envs)
    returns, _ = evaluate_policy(model, envs, args.eval_episodes, deterministic=False, return_episode_rewards=True)
    return float(np.mean(np.array(returns) > 0))


def record_video(args: Args, model: PPO, path: Path) -> None:
    env = make_env(args)
    obs, done = env.reset(seed=2**40 + args.seed)[0], False
    with imageio.get_writer(path, fps=8) as video:
        while not done:
            video.append_data(np.asarray(env.render()))
            obs, _, terminated, truncated, _ = env.step(model.predict(obs)[0][()])  # a scalar, if it has no axes
            done = terminated or truncated
        video.append_data(np.asarray(env.render()))


@exit_on_error(OSError, gym.error.Error)
def main(args: Args) -> dict[str, Any]:
    validate_args(args)
    require(args.seed * args.num_envs < 2**31, "--seed times --num-envs must be below 2**31")
    if args.goals != "llm":
        require_defaults(args, "goals_file", "needs --goals llm")
    name = f"{args.exp_name or f'minigrid_{args.goals}'}_seed{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
    directory = Path(args.run_dir or f"runs/{name}").expanduser()
    require(not any(directory.glob("*")), f"{directory} is not empty: choose another --run-dir")
    torch.set_num_threads(1)

    llm = LanguageModel(args.llm, args.llm_base_url, args.cache_dir, args.device, args.llm_budget)
    encoder = SentenceEncoder(args.encoder, args.cache_dir)
    goal_source = GoalSource(PROMPT, llm, encoder)
    if args.goals_file:
        require_defaults(args, "llm llm_base_url", "has no effect with --goals-file, which asks no model")
        goal_source = GoalSource.from_file(args.goals_file, encoder)

    def add_reward(env: gym.Env) -> gym.Env:
        source = goal_source if args.goals == "llm" else None
        settings = args.threshold, args.reward_scale, args.word_threshold, args.horizon
        return EllmReward(env, caption_state, caption_transition, source, *settings)

    envs = DummyVecEnv([lambda: make_env(args, None if args.goals == "none" else add_reward)] * args.num_envs)
    model = PPO(
        "MlpPolicy",
        VecMonitor(envs),
        args.learning_rate,
        n_steps=64,
        batch_size=256,
        n_epochs=6,
        gamma=0.97,
        ent_coef=0.01,
        policy_kwargs={"activation_fn": torch.nn.ReLU},
        seed=args.seed * args.num_envs,  # environment i gets this plus i, so no two runs share layouts
        device=args.device,
    )
    envs.reset()  # the first queries, before any file is written
    start_time = time.monotonic()
    model.set_logger(logger.configure(str(directory), ["stdout", "tensorboard"]))
    model.learn(args.total_timesteps, log_interval=10)
    model.logger.dump(model.num_timesteps)
    model.logger.close()
    model.save(directory / "model.zip")
    scores = {sentence: dict.fromkeys(goals, 1) for sentence, goals in goal_source.goals_by_sentence.items()}
    write_json(directory / "goals.json", scores)

    summary: dict[str, Any] = {"steps": model.num_timesteps, "seconds": round(time.monotonic() - start_time, 1)}
    summary |= {"success_rate": evaluate_agent(args, model), "llm_queries": llm.query_count}
    summary |= {"goals": goal_source.goals_by_sentence, "args": vars(args)}
    write_json(directory / "summary.json", summary)
    if args.capture_video:
        record_video(args, model, directory / "video.mp4")
    print(f"Success rate {summary['success_rate']:.2f} in {args.eval_episodes} episodes. Files are in {directory}")
    return summary


if __name__ == "__main__":
    main(tyro.cli(Args))
