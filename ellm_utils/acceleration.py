"""Faster forms of three operations, which compute the same values as the plain ones."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

EAGER_CALL_COUNT = 3  # calls before the capture, which allocate the optimizer's state and the libraries' workspaces


def sum_vectors(groups: Sequence[Sequence[str]], get_vector: Callable[[str], np.ndarray], size: int) -> np.ndarray:
    """`[sum(map(get_vector, group)) for group in groups]`, as one sparse product. Shape (len(groups), size)."""
    texts = list(itertools.chain(*groups))
    rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
    vectors = np.array(list(map(get_vector, rows)), np.float32).reshape(len(rows), size)
    indices, offsets = np.fromiter(map(rows.get, texts), int), np.cumsum([0, *map(len, groups)])
    return (
        scipy.sparse.csr_array((np.ones(len(texts), np.float32), indices, offsets), (len(groups), len(rows))) @ vectors
    )


class CodeEmbedding(nn.Embedding):
    """`nn.Embedding` for a small table. Its gradient is twice as fast on a CPU, and sums in a fixed order on a GPU."""

    def forward(self, codes: Tensor) -> Tensor:
        if codes.device.type == "cpu":
            return self.weight.index_select(0, codes.flatten()).unflatten(0, codes.shape)
        return (codes[..., None] == torch.arange(self.num_embeddings, device=codes.device)).float() @ self.weight


class CapturedUpdate:
    """Calls `update(args, q_network, target_network, optimizer, batch)`. On a GPU, it replays that as a CUDA graph.

    A replay runs no Python, so only the batch, the weights and the learning rate may change between calls.
    """

    def __init__(self, update: Callable, args: Any, q_network: Any, target_network: Any, optimizer: Any) -> None:
        self.update = lambda batch: update(args, q_network, target_network, optimizer, batch)
        self.optimizer, self.call_count = optimizer, 0
        self.stream = torch.cuda.Stream(args.device) if args.device != "cpu" else None
        self.learning_rate = torch.zeros((), device=args.device)

    def __call__(self, batch: Sequence[Tensor]) -> Any:
        if self.stream is None:
            return self.update(batch)
        group, main_stream = self.optimizer.param_groups[0], torch.cuda.current_stream(self.stream.device)
        settings = {name: group[name] for name in ("lr", "capturable")}
        group.update(lr=self.learning_rate.fill_(group["lr"]), capturable=True)
        self.stream.wait_stream(main_stream)
        with torch.cuda.stream(self.stream):  # the calls before a capture must be on a side stream too
            losses = self.update(batch) if self.call_count < EAGER_CALL_COUNT else self.replay(batch)
        main_stream.wait_stream(self.stream)
        group.update(settings)  # so that checkpoints are the same on every device
        self.call_count += 1
        return losses

    def replay(self, batch: Sequence[Tensor]) -> Any:
        if self.call_count == EAGER_CALL_COUNT:
            self.graph, self.inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.update(self.inputs)
        for static_input, tensor in zip(self.inputs, batch, strict=True):
            static_input.copy_(tensor)
        self.graph.replay()
        return self.outputs
