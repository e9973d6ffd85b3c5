"""A running mean and variance that live on the device and in a `state_dict`."""

import torch
from torch import Tensor, nn


class RunningMeanStd(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape))
        self.variance = nn.Buffer(torch.zeros(shape))
        self.count = nn.Buffer(torch.tensor(0))

    def update(self, rows: Tensor) -> None:
        self.count.add_(len(rows))
        mean = rows.mean(dim=0)
        weight, shift = len(rows) / self.count, mean - self.mean
        self.variance.lerp_((rows - mean).square().mean(dim=0) + (1 - weight) * shift.square(), weight)
        self.mean.add_(weight * shift)

    def normalize(self, rows: Tensor) -> Tensor:
        """Zero mean and unit variance, clipped to ±5."""
        return ((rows - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-5, 5)
