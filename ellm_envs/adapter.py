"""Any Gymnasium environment with discrete actions, in the form that a copy of `ellm_dqn_crafter.py` trains on."""

import copy
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ellm_envs.vector import BatchedSimulator, Info

MAX_OBS_SIZE = 10_000
DEFAULT_STEP_LIMIT = 1000
FACT_KINDS: dict[str, Sequence[str]] = {"target": (), "carried": ()}  # those that the script always reads


def check_environment(env: gym.Env, action_names: Sequence[str], phrases: Sequence[str]) -> None:
    """Exit if the DQN script cannot take `env`, or if the names do not fit it."""
    actions, observations = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Discrete):
        sys.exit(f"error: DQN needs a Discrete action space, not {actions}; the EllmReward wrapper takes any")
    if actions.n != len(action_names):
        sys.exit(f"error: the environment has {actions.n} actions, and ACTION_NAMES has {len(action_names)}")
    if not phrases or not set(phrases) <= set(action_names):
        sys.exit(f"error: PHRASES must be one or more of ACTION_NAMES, not {phrases}")
    try:
        size = gym.spaces.flatdim(observations)
    except (NotImplementedError, ValueError):
        sys.exit(f"error: cannot flatten observations of {observations}; select its arrays with a wrapper")
    if size > MAX_OBS_SIZE:
        sys.exit(f"error: an observation has {size} numbers, and the network is an MLP for at most {MAX_OBS_SIZE}")


class GymnasiumAdapter(BatchedSimulator):
    """docs/own-environment.md describes the arguments. A saved episode is restored by replaying its actions."""

    state_names = ("action_history", "step_counts")
    view_shape, code_count, background, is_pixels = (0, 0), 1, 0, False  # no grid: every number is read alike

    def __init__(
        self,
        num_envs: int,
        make_env: Callable[[], gym.Env],
        action_names: Sequence[str],
        phrases: Sequence[str],
        subjects: dict[str, Sequence[str]],
        describe_state: Callable[[Any], dict[str, Iterable[str]]],
        took_effect: Callable[[Any, int, Any], bool],
    ) -> None:
        self.envs: list[Any] = [make_env() for _ in range(num_envs)]
        env = self.envs[0]
        check_environment(env, action_names, phrases)
        flat_space: Any = gym.spaces.flatten_space(env.observation_space)
        self.is_signed = bool((flat_space.low < 0).any())
        is_byte = flat_space.dtype.kind in "iub" and flat_space.low.min() >= 0 and flat_space.high.max() <= 255
        shape = (flat_space.shape[0] * (2 if self.is_signed else 1),)
        space = gym.spaces.Box(0, 255, shape, np.uint8) if is_byte else gym.spaces.Box(0, np.inf, shape, np.float32)
        step_limit = getattr(env.spec, "max_episode_steps", None) or DEFAULT_STEP_LIMIT
        super().__init__(num_envs, space, tuple(action_names), step_limit, 1, "rgb_array")

        self.subjects, self.describe_state, self.took_effect = FACT_KINDS | subjects, describe_state, took_effect
        self.fingerprint = getattr(env.spec, "id", "")
        self.is_phrase = np.isin(list(action_names), list(phrases))
        self.moves = [index for index, name in enumerate(action_names) if name not in phrases] or range(len(phrases))
        masks = [(kind, "?", (len(names),)) for kind, names in self.subjects.items()]
        scalars = [("step", "i8"), ("action", "i8"), ("took_effect", "?"), ("success_rate", "f8")]
        self.facts_dtype = np.dtype([*masks, *scalars])
        self.last_facts = np.zeros(num_envs, self.facts_dtype)
        self.last_obs: list[Any] = [None] * num_envs  # copies, as an environment may change its arrays in place
        self.action_history = np.zeros((num_envs, step_limit), np.int32)
        self.step_counts = np.zeros(num_envs, np.int64)

    def start_episode(self, index: int, seed: int, episode_number: int) -> None:
        obs, _ = self.envs[index].reset(seed=hash((seed, episode_number)) % 2**31)
        self.last_obs[index] = copy.deepcopy(obs)
        self.last_facts[index] = self.step_counts[index] = 0

    def step_env(self, index: int, action: int) -> tuple[float, bool, int]:
        """The reward, the termination, and the step count, which is the limit if the environment truncates."""
        env, facts, obs = self.envs[index], self.last_facts[index], self.last_obs[index]
        next_obs, reward, terminated, truncated, _ = env.step(int(env.action_space.start) + action)
        self.last_obs[index] = copy.deepcopy(next_obs)
        self.action_history[index, self.step_counts[index]] = facts["action"] = action
        self.step_counts[index] += 1
        facts["took_effect"] = self.took_effect(obs, action, self.last_obs[index])
        facts["step"], facts["success_rate"] = self.step_counts[index], terminated and reward > 0
        return float(reward), bool(terminated), self.max_episode_steps if truncated else facts["step"]

    def advance(self, actions: np.ndarray) -> Any:
        return tuple(map(np.array, zip(*map(self.step_env, range(self.num_envs), actions.tolist()), strict=True)))

    def observe(self, indices: np.ndarray, obs: np.ndarray, facts: np.ndarray) -> None:
        for index in indices:
            vector: Any = gym.spaces.flatten(self.envs[index].observation_space, self.last_obs[index])
            # The network takes a logarithm, so signed values are split into their positive and negative parts.
            obs[index] = np.hstack([vector, -vector]).clip(min=0) if self.is_signed else vector
            facts[index] = self.last_facts[index]
            for kind, names in self.describe_state(self.last_obs[index]).items():
                for name in names:
                    if name not in self.subjects.get(kind, ()):
                        sys.exit(f"error: describe_state gave {name!r}, which SUBJECTS[{kind!r}] does not list")
                    facts[kind][index, self.subjects[kind].index(name)] = True

    def build_info(self, facts: np.ndarray) -> Info:
        has_rule = np.ones(len(facts), bool)
        action = dict(name=facts["action"], took_effect=facts["took_effect"], has_rule=has_rule, aimed=~has_rule)
        action["took_effect"] = action["took_effect"] & self.is_phrase[facts["action"]]  # a move has no caption
        info: Info = {name: facts[name] for name in (*self.subjects, "step")}
        return info | {
            "counts": facts["carried"].astype(int),
            "action": action,
            "truth": {"success_rate": facts["success_rate"]},
        }

    def render_frame(self, index: int) -> np.ndarray:
        return self.envs[index].render()

    def check_state(self, arrays: dict[str, np.ndarray]) -> None:
        action, action_count = arrays["action_history"].max(), len(self.action_names)
        if action >= action_count:
            raise ValueError(f"the saved state has action {action}, and this environment has {action_count} actions")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        histories = [row[:count].tolist() for row, count in zip(self.action_history, self.step_counts, strict=True)]
        self.episode_counts -= 1
        self.start_episodes(self.all_indices)
        for index, actions in enumerate(histories):
            for action in actions:
                self.step_env(index, action)
