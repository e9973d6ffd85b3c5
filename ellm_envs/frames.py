"""The layout of a 64x64 frame, which both simulators draw as 9x9 tiles and a margin of one pixel."""

import numpy as np

FRAME_SIDE = 64
TILE = 7  # pixels along a side of a tile
_row, _column, _y, _x = np.indices((9, 9, TILE, TILE)).reshape(4, 9 * 9, TILE * TILE)
# For each tile, row by row, the index of each of its pixels among the frame's. Shape (81, 49).
TILE_PIXELS = (_row * TILE + _y) * FRAME_SIDE + _column * TILE + _x
