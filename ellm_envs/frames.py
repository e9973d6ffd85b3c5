"""Observation preprocessing."""

import numpy as np

TILE = 7  # pixels along a side of a cell, in a frame of 9x9 cells
FRAME_SHAPE = (64, 64, 3)
_row, _column, _y, _x = np.indices((9, 9, TILE, TILE)).reshape(4, -1)
PIXEL_SUBSAMPLE_INDICES = np.ravel_multi_index((_row * TILE + _y, _column * TILE + _x, (_y + _x) % 3), FRAME_SHAPE)


def flatten_observations(obs: np.ndarray) -> np.ndarray:
    """Flatten a batch of frames tile by tile, keeping one RGB channel per pixel. A batch of vectors is unchanged."""
    if obs.ndim == 2:
        return obs
    if obs.shape[1:] != FRAME_SHAPE:
        raise ValueError(f"an observation must be a vector or have shape {FRAME_SHAPE}, not {obs.shape[1:]}")
    return obs.reshape(len(obs), -1).take(PIXEL_SUBSAMPLE_INDICES, axis=1)
