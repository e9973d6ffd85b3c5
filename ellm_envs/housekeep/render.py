"""Pictures of a home: the first-person view, and the floor plan."""

import colorsys
import math
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ellm_envs.housekeep.home import CELL, RADIUS, Plan
from ellm_envs.jit import kernel

SHELL_COLOURS = [(205, 200, 190), (125, 105, 85), (235, 235, 235)]  # wall, floor, ceiling


def build_palette(places: Sequence[str], objects: Sequence[str]) -> np.ndarray:
    """A colour for each code. A name has the same one in every home: dull for furniture, bright for objects."""
    colours: list[Sequence[float]] = [*SHELL_COLOURS]
    for names, saturation, least in ((places, 0.35, 90), (objects, 1.0, 190)):
        for name in names:
            hue, shade = divmod(zlib.crc32(name.encode()) / 2**26, 1)
            colours.append(colorsys.hsv_to_rgb(hue / 64, saturation, least + (255 - least) * shade))
    return np.array(colours)


@kernel
def draw_first_person(
    colours: np.ndarray, codes: np.ndarray, distances: np.ndarray, held: int, frame: np.ndarray
) -> None:
    """Flat colours that darken with distance. A held object is a square in the lower right corner."""
    size = len(codes)
    for row in range(size):
        for column in range(size):
            in_hand = held > 0 and min(row, column) >= size * 7 // 8
            code, light = (held, 1.0) if in_hand else (codes[row, column], 1 / (1 + 0.15 * distances[row, column]))
            for channel in range(3):
                frame[row, column, channel] = colours[code, channel] * light


def draw_floor_plan(
    plan: Plan, boxes: np.ndarray, colours: np.ndarray, x: float, z: float, yaw: float, size: int
) -> np.ndarray:
    """From above, with z downwards: walls, each box in its colour, and the robot with its heading."""
    side = max(plan.walls.shape)
    walls = np.pad(plan.walls, [(0, side - length) for length in plan.walls.shape], constant_values=True)
    image = (
        Image.fromarray(np.where(walls.T, 40, 240).astype(np.uint8))
        .resize((size, size), Image.Resampling.NEAREST)
        .convert("RGB")
    )
    draw, scale = ImageDraw.Draw(image), size / side / CELL
    for i in np.argsort(boxes[:, 4]):
        corners = (boxes[i].reshape(2, 3)[:, ::2] - plan.corner) * scale
        draw.rectangle(corners.ravel().tolist(), tuple(colours[i].astype(int)), "#555")
    u, v = (np.array([x, z]) - plan.corner) * scale
    draw.circle((u, v), RADIUS * scale, "black")
    draw.line((u, v, u - 0.6 * scale * math.sin(yaw), v - 0.6 * scale * math.cos(yaw)), "black", 2)
    return np.asarray(image)
