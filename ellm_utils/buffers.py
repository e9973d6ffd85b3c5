"""The storage of a replay buffer. Each script composes its batches and n-step transitions from it."""

from typing import Any

import numpy as np

from ellm_utils.cli import require, require_memory
from ellm_utils.state import Stateful


class RingBuffer(Stateful):
    """Step number `i` is in row `i % capacity`, and the same environment's next step is number `i + num_envs`."""

    history_length = 0  # the earlier steps of its environment that a sampled step reads too, as in a frame stack

    def __init__(self, args: Any, obs: np.ndarray, text_size: int) -> None:
        """`obs` is a batch of observations in the form in which they will be stored."""
        self.args = args
        self.rng = np.random.default_rng([args.seed, 1])
        self.step_count = 0
        self.capacity = args.buffer_size // args.num_envs * args.num_envs
        self._span = args.num_envs * (self.history_length + args.n_step)  # of the steps that one transition reads
        require(self.capacity > self._span, f"--buffer-size must exceed {self._span} with this --num-envs and --n-step")
        examples = obs[0], np.zeros(text_size, np.float16), np.int64(), np.float32(), np.False_, np.False_
        self.nbytes = self.capacity * sum(example.nbytes for example in examples)
        require_memory(self.nbytes, "--buffer-size")
        self._columns = [np.empty((self.capacity, *example.shape), example.dtype) for example in examples]

    def get_columns(self) -> list[np.ndarray]:
        """Observations, text features, actions, rewards, terminations and truncations, without the empty rows."""
        return [column[: self.step_count] for column in self._columns]

    def add(self, *values: Any) -> None:
        """Store one step of each environment, with `values` in the order of `get_columns`."""
        start = self.step_count % self.capacity
        for column, value in zip(self._columns, values, strict=True):
            column[start : start + self.args.num_envs] = value
        self.step_count += self.args.num_envs

    def holds_more_than(self, step_count: int) -> bool:
        """It must also hold enough steps for one n-step transition."""
        return self.step_count > max(step_count, self._span)

    def get_oldest_step(self) -> int:
        return max(0, self.step_count - self.capacity)

    def draw_steps(self, count: int) -> np.ndarray:
        """Uniform draws from the numbers of the stored steps whose history and --n-step successors are stored too."""
        first = self.get_oldest_step() + self.args.num_envs * self.history_length
        return self.rng.integers(first, self.step_count - self.args.num_envs * self.args.n_step, count)

    def find_steps(self, row_mask: np.ndarray) -> np.ndarray:
        """The numbers of the steps in the rows of `row_mask` whose --n-step successors are stored."""
        oldest_step = self.get_oldest_step()
        steps = oldest_step + (np.flatnonzero(row_mask) - oldest_step) % self.capacity
        return steps[steps < self.step_count - self.args.num_envs * self.args.n_step]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"filled_columns": self.get_columns()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for column, rows in zip(self._columns, state["filled_columns"], strict=True):
            column[: len(rows)] = rows.numpy().reshape(-1, *column.shape[1:])
        super().load_state_dict({name: value for name, value in state.items() if name != "filled_columns"})
