"""Moving arrays to a network's device, and a faster form of the pooled embedding."""

import numpy as np
import torch
from torch import Tensor, nn

from ellm_envs.jit import kernel


def to_tensors(network: nn.Module, *arrays: np.ndarray) -> list[Tensor]:
    """The arrays on the device of `network`, with floating-point numbers as float32."""
    device = next(network.parameters()).device
    tensors = [torch.as_tensor(array, device=device) for array in arrays]
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in tensors]


@kernel
def sum_code_weights(codes: np.ndarray, pooling: np.ndarray, code_count: int) -> np.ndarray:
    """The total weight of each code in each region. Shape (batch, regions, code_count)."""
    weights = np.zeros((len(codes), len(pooling), code_count), np.float32)
    for region, cell in zip(*np.nonzero(pooling)):
        for row in range(len(codes)):
            weights[row, region, codes[row, cell]] += pooling[region, cell]
    return weights


def embed_and_pool(embedding: nn.Embedding, codes: Tensor, pooling: Tensor) -> Tensor:
    """`pooling @ embedding(codes)`, in an order that is several times faster on a CPU."""
    code_count = embedding.num_embeddings
    if codes.is_cpu and code_count < codes.shape[1] and codes.max() < code_count:
        return torch.from_numpy(sum_code_weights(codes.long().numpy(), pooling.numpy(), code_count)) @ embedding.weight
    cells = embedding.weight.index_select(0, codes.T.flatten().long()).unflatten(0, codes.T.shape)
    return torch.einsum("rc,cbf->brf", pooling, cells)
