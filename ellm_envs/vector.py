"""The Gymnasium protocol for simulators that keep a whole batch in arrays."""

import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

Info = dict[str, Any]
SEED_BYTES = 16


@functools.cache
def get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """`process_id` is only a cache key: a forked process inherits a pool without its threads, and needs a new one."""
    return ThreadPoolExecutor(thread_count)


def check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def check_mask(name: str, mask: Any, num_envs: int) -> None:
    """Raise the errors of Gymnasium's vector environments. NumPy would read an integer mask as indices."""
    if not isinstance(mask, np.ndarray) or mask.dtype != bool:
        raise TypeError(f"{name} must be a NumPy array of dtype bool, not {mask!r}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape ({num_envs},), not {mask.shape}")


class BatchedSimulator(VectorEnv):
    """A vector environment with same-step autoreset. docs/environments.md describes `info` and the saved state."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8, "autoreset_mode": AutoresetMode.SAME_STEP}
    description = "on unseen worlds"  # where an evaluation in these environments takes place
    state_names: tuple[str, ...]  # the array attributes in which a subclass keeps its whole state
    view_shape: tuple[int, int]  # of the grid of codes that a symbolic observation starts with
    facts_dtype: np.dtype  # the record that `observe` fills for each environment

    def __init__(
        self,
        num_envs: int,
        observation_space: gym.spaces.Box,
        action_names: tuple[str, ...],
        max_episode_steps: int,
        threads: int,
        render_mode: str | None,
    ) -> None:
        for option, value in {"num_envs": num_envs, "max_episode_steps": max_episode_steps, "threads": threads}.items():
            if not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{option} must be a positive integer, not {value!r}")
        self.num_envs, self.cell_count = num_envs, math.prod(self.view_shape)
        self.action_names = action_names
        self.max_episode_steps = max_episode_steps
        self.threads = threads
        self.render_mode = render_mode
        self.single_observation_space: gym.spaces.Box = observation_space
        self.single_action_space = gym.spaces.Discrete(len(action_names))
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.all_indices = np.arange(num_envs)
        self.seed_bytes = np.zeros((num_envs, SEED_BYTES), np.uint8)  # seeds may be wider than any integer dtype
        self.episode_counts = np.zeros(num_envs, np.int64)  # episodes started since each environment was seeded

    def start_episode(self, index: int, seed: int, episode_number: int) -> None:
        """Put one environment at the start of episode `episode_number` (from 1) of `seed`."""
        raise NotImplementedError

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply valid actions. Return the rewards, the terminations and the step count of each episode."""
        raise NotImplementedError

    def observe(self, indices: np.ndarray, obs: np.ndarray, facts: np.ndarray) -> None:
        """Overwrite the rows `indices` of `obs` and `facts`."""
        raise NotImplementedError

    def build_info(self, facts: np.ndarray) -> Info:
        raise NotImplementedError

    def render_frame(self, index: int) -> np.ndarray:
        raise NotImplementedError

    def check_state(self, arrays: dict[str, np.ndarray]) -> None:
        """Raise ValueError if the saved `arrays`, which have the attributes' dtypes and shapes, need other options."""
        raise NotImplementedError

    def run_threaded(self, function: Callable[[np.ndarray], None], indices: np.ndarray) -> None:
        """Call `function` on disjoint slices of `indices`, one per thread."""
        if self.threads == 1 or len(indices) <= 1:
            function(indices)
        else:
            slices = np.array_split(indices, min(self.threads, len(indices)))
            list(get_thread_pool(self.threads, os.getpid()).map(function, slices))

    def start_episodes(self, indices: np.ndarray) -> None:
        for index in indices.tolist():
            self.episode_counts[index] += 1
            seed = int.from_bytes(self.seed_bytes[index].tobytes(), "little")
            self.start_episode(index, seed, int(self.episode_counts[index]))

    def observe_all(self) -> tuple[np.ndarray, np.ndarray]:
        obs = np.empty((self.num_envs, *self.single_observation_space.shape), self.single_observation_space.dtype)
        facts = np.empty(self.num_envs, self.facts_dtype)
        self.run_threaded(lambda indices: self.observe(indices, obs, facts), self.all_indices)
        return obs, facts

    def get_observation(self) -> tuple[np.ndarray, Info]:
        """The current `obs` and `info`, without stepping."""
        obs, facts = self.observe_all()
        return obs, self.build_info(facts)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[np.ndarray, Info]:
        """Environment i gets `seed + i`, or `seed[i]`. `options["reset_mask"]` selects the environments to reset.

        The first seed that is not None also seeds `np_random`.
        """
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else list(seed)
        if len(seeds) != self.num_envs or any(not 0 <= (value or 0) < 256**SEED_BYTES for value in seeds):
            raise ValueError(f"seed must be one or {self.num_envs} integers in [0, 2**{8 * SEED_BYTES}), not {seed}")
        reset_mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        check_mask("reset_mask", reset_mask, self.num_envs)

        indices = self.all_indices[reset_mask]
        for index in indices:
            value = seeds[index]
            if value is None and self.episode_counts[index] == 0:
                value = int(self.np_random.integers(2**31))
            if value is not None:
                self.seed_bytes[index] = list(int(value).to_bytes(SEED_BYTES, "little"))
                self.episode_counts[index] = 0
        super().reset(seed=next((int(value) for value in seeds if value is not None), None))

        self.run_threaded(self.start_episodes, indices)
        return self.get_observation()

    def step_without_reset(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Validate and apply the actions. Return the rewards, terminations and truncations."""
        actions, action_count = np.asarray(actions), len(self.action_names)
        if actions.shape != (self.num_envs,):
            raise ValueError(f"actions must have shape ({self.num_envs},), not {actions.shape}")
        if actions.dtype.kind not in "iu" or np.count_nonzero(actions // np.int64(action_count)):
            raise ValueError(f"an action must be an integer from 0 to {action_count - 1}, not {actions.squeeze()}")
        if np.count_nonzero(self.episode_counts) < self.num_envs:
            raise gym.error.ResetNeeded("call reset() before step()")
        rewards, terminations, step_counts = self.advance(actions.astype(np.int64))
        return rewards, terminations, (step_counts >= self.max_episode_steps) & ~terminations

    def step(self, actions: Any, truncate: Any = False) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Info]:
        """The episodes of the mask `truncate` end after this step, as at the time limit."""
        if not isinstance(truncate, bool | np.bool_):
            check_mask("truncate", truncate, self.num_envs)
        rewards, terminations, truncations = self.step_without_reset(actions)
        return self.finish_step(rewards, terminations, truncations | (truncate & ~terminations))

    def finish_step(self, rewards: np.ndarray, terminations: np.ndarray, truncations: np.ndarray) -> Any:
        """Observe, reset the environments whose episodes ended, and return what `step` returns."""
        obs, facts = final_obs, final_facts = self.observe_all()
        dones = terminations | truncations
        if dones.any():
            obs, facts = final_obs.copy(), final_facts.view(np.uint8).copy().view(self.facts_dtype)
            self.run_threaded(self.start_episodes, dones.nonzero()[0])
            self.observe(dones.nonzero()[0], obs, facts)
        info = self.build_info(facts)
        final_info = self.build_info(final_facts) if dones.any() else dict(info)
        info.update(final_obs=final_obs, _final_obs=dones, final_info=final_info, _final_info=dones)
        return obs, rewards, terminations, truncations, info

    def render(self) -> Any:
        return tuple(map(self.render_frame, range(self.num_envs))) if self.render_mode == "rgb_array" else None

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of the whole state, as byte arrays."""
        names = ("seed_bytes", "episode_counts", *self.state_names)
        return {name: getattr(self, name).view(np.uint8).copy() for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raise ValueError, and change nothing, if `state` is from an environment with other options."""
        arrays = {}
        for name in ("seed_bytes", "episode_counts", *self.state_names):
            if name not in state:
                raise ValueError(f"the saved state has no {name!r}, so it is not from a {type(self).__name__}")
            arrays[name] = np.empty_like(getattr(self, name))
            target, source = arrays[name].view(np.uint8), np.asarray(state[name])
            if source.shape != target.shape:
                raise ValueError(f"the saved {name} has shape {source.shape}, and this environment's {target.shape}")
            target[...] = source
        self.check_state(arrays)

        for name, array in arrays.items():
            getattr(self, name).view(np.uint8)[...] = array.view(np.uint8)


def get_make_step_limit() -> int | None:
    """The `max_episode_steps` of the `gym.make` call that is constructing the caller, if any.

    `gym.make` only wraps the environment in `TimeLimit`, which cannot extend a limit that depends on an option.
    It passes the value neither to the constructor nor in the unwrapped environment's `spec`, where it is always None.
    """
    frame: Any = inspect.currentframe()
    caller = frame.f_back.f_back
    if caller.f_code is not gym.make.__code__:
        return None
    limit = caller.f_locals["max_episode_steps"] or getattr(caller.f_locals["id"], "max_episode_steps", None)
    return None if limit == -1 else limit


class SingleSimulator(gym.Env):
    """A batch of one, without autoreset, whose `info` holds names in place of arrays."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.observation_space = batch.single_observation_space
        self.action_space = batch.single_action_space
        self.render_mode = batch.render_mode
        for name in ("action_names", "subjects", "view_shape", "code_count", "background", "moves", "fingerprint"):
            setattr(self, name, getattr(batch, name))

    def name_facts(self, facts: Any) -> Info:
        raise NotImplementedError

    def get_observation(self) -> tuple[np.ndarray, Info]:
        obs, facts = self.batch.observe_all()
        return obs[0], self.name_facts(dict(zip(facts.dtype.names, facts.item(), strict=True)))

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.batch.reset(seed=seed)
        return self.get_observation()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        rewards, terminations, truncations = self.batch.step_without_reset([action])
        obs, info = self.get_observation()
        return obs, rewards.item(), terminations.item(), truncations.item(), info

    def render(self) -> Any:
        return self.batch.render_frame(0) if self.render_mode == "rgb_array" else None


class SimulatorWrapper(VectorWrapper):
    """A vector wrapper that also forwards the simulator's own attributes."""

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)
