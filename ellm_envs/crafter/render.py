"""The player's view as codes, and as Crafter's frames. Frames equal the game's own apart from the night noise."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ellm_envs.crafter.state import (
    ARROW,
    DIRECTIONS,
    MATERIALS,
    MAX_COUNT,
    NO_OBJECT,
    PLANT,
    PLAYER,
    RIPE_AGE,
    Game,
    constants,
    get_material,
    get_object_index,
)
from ellm_envs.jit import int64, kernel

from crafter import engine  # isort: skip

COLUMNS, ROWS = 9, 7
# A cell's code: 0 is beyond the map's edge, then come the materials, then the objects' textures.
SPRITES = ("cow", "zombie", "skeleton", "plant", "plant-ripe", "player-sleep") + tuple(
    f"{name}-{side}" for name in ("arrow", "player") for side in ("left", "right", "up", "down")
)
CODES = MATERIALS + SPRITES
CODE_OF_KIND = tuple(map(CODES.index, ("player-left", "cow", "zombie", "skeleton", "arrow-left", "plant")))
RIPE_PLANT_CODE, SLEEPING_PLAYER_CODE = CODES.index("plant-ripe"), CODES.index("player-sleep")


class Atlas(NamedTuple):
    """Everything that frames of one size are drawn from. Images are stored row first, as (rows, 3 × columns)."""

    tiles: np.ndarray  # by material and code
    items: np.ndarray  # by item and count
    vignette: np.ndarray
    noise: np.ndarray  # a frame's night noise is a slice of this, so drawing cannot change play


@functools.cache
def build_atlas(frame_size: int) -> Atlas:
    unit = frame_size // COLUMNS
    textures, square = engine.Textures(constants.root / "assets"), np.array((unit, unit))
    tiles = np.full((len(MATERIALS), len(CODES), unit, unit, 3), 127, np.uint8)
    for material, name in enumerate(MATERIALS[1:], 1):
        tiles[material] = textures.get(name, square)[..., :3]
        for code, sprite in enumerate(SPRITES, len(MATERIALS)):
            engine._draw_alpha(tiles[material, code], (0, 0), textures.get(sprite, square))
    item_view = engine.ItemView(textures, (1, 1))
    items = np.array([[item_view({item: count}, square) for count in range(MAX_COUNT + 1)] for item in constants.items])
    tiles, items = (images.swapaxes(2, 3).reshape(*images.shape[:3], 3 * unit) for images in (tiles, items))
    vignette = engine.LocalView._vignette(None, (COLUMNS * unit, ROWS * unit), 0.5).T.copy()
    return Atlas(tiles, items, vignette, np.random.default_rng(0).uniform(32, 127, 32 * vignette.size))


@kernel
def get_code(game: Game, x: int, y: int) -> int:
    index = get_object_index(game, x, y)
    if index == NO_OBJECT:
        return get_material(game, x, y)
    obj = game.objects[index]
    if obj.kind == PLAYER and game.sleeping:
        return SLEEPING_PLAYER_CODE
    if obj.kind == PLANT and obj.timer >= RIPE_AGE:
        return RIPE_PLANT_CODE
    if obj.kind in (PLAYER, ARROW):
        for side, (dx, dy) in enumerate(DIRECTIONS):
            if obj.facing_x == dx and obj.facing_y == dy:
                return CODE_OF_KIND[obj.kind] + side
    return CODE_OF_KIND[obj.kind]


@kernel
def get_grey(red: int, green: int, blue: int) -> int:
    """Pillow's conversion to mode L."""
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


@kernel
def blend_dusk(day: int, night: int, grey: int, tint: int, daylight: float) -> int:
    desaturated = (6 * grey + 4 * night + 5) * 6554 >> 16  # Pillow's blend at 0.4, in integers
    return int(daylight * day + (1 - daylight) * (0.5 * desaturated + 0.5 * tint))


@kernel
def shade_pixel(game: Game, colour: Any, noise_weight: float, noise: float) -> tuple[int, int, int]:
    """Crafter's night noise, dusk and sleep tint."""
    red, green, blue = colour
    night_red = int((1 - noise_weight) * red + noise_weight * noise)
    night_green = int((1 - noise_weight) * green + noise_weight * noise)
    night_blue = int((1 - noise_weight) * blue + noise_weight * noise)
    grey = get_grey(night_red, night_green, night_blue)
    red = blend_dusk(red, night_red, grey, int64(0), game.daylight)
    green = blend_dusk(green, night_green, grey, int64(16), game.daylight)
    blue = blend_dusk(blue, night_blue, grey, int64(64), game.daylight)
    if game.sleeping:
        grey = get_grey(red, green, blue) // 2
        return grey, grey, grey + 8
    return red, green, blue


@kernel
def draw_frame(game: Game, atlas: Atlas, noise_start: int, frame: np.ndarray) -> None:
    """Draw into `frame`, which is flat and zeroed. Indices are unsigned, which spares the checks for negative ones."""
    unit, view_width = atlas.tiles.shape[2], atlas.vignette.shape[1]
    stride = 3 * int(np.sqrt(len(frame) // 3))
    tiles, items, vignette, noise = atlas.tiles.ravel(), atlas.items.ravel(), atlas.vignette.ravel(), atlas.noise
    tile_size, player = 3 * unit * unit, game.objects[PLAYER]
    darkness = max(0.0, 2 * (0.5 - game.daylight))
    drawn_at = np.full(atlas.tiles.shape[0] * atlas.tiles.shape[1], -1)  # by day, equal tiles are shaded only once

    def copy_tile(source: np.ndarray, source_start: int, source_stride: int, start: int) -> None:
        for row in range(unit):
            source_row, row_start = np.uint64(source_start + row * source_stride), np.uint64(start + row * stride)
            for offset in range(np.uint64(3 * unit)):
                frame[row_start + offset] = source[source_row + offset]

    for cell in range(COLUMNS * ROWS):
        cell_row, cell_column = divmod(cell, COLUMNS)
        x, y = player.x + cell_column - COLUMNS // 2, player.y + cell_row - ROWS // 2
        tile = get_material(game, x, y) * atlas.tiles.shape[1] + get_code(game, x, y)
        start = unit * (cell_row * stride + 3 * cell_column)
        if darkness == 0 and drawn_at[tile] >= 0:
            copy_tile(frame, drawn_at[tile], stride, start)
            continue
        drawn_at[tile] = start
        for row in range(unit):
            for column in range(unit):
                pixel = (cell_row * unit + row) * view_width + cell_column * unit + column
                source, target = tile * tile_size + 3 * (row * unit + column), start + row * stride + 3 * column
                red, green, blue = shade_pixel(
                    game,
                    (
                        int(tiles[np.uint64(source)]),
                        int(tiles[np.uint64(source + 1)]),
                        int(tiles[np.uint64(source + 2)]),
                    ),
                    darkness * vignette[np.uint64(pixel)],
                    noise[np.uint64(noise_start + pixel)],
                )
                frame[np.uint64(target)], frame[np.uint64(target + 1)], frame[np.uint64(target + 2)] = red, green, blue
    for item, count in enumerate(game.inventory):
        cell_row, cell_column = divmod(COLUMNS * ROWS + item, COLUMNS)
        source = (item * (MAX_COUNT + 1) + count) * tile_size
        copy_tile(items, source, 3 * unit, unit * (cell_row * stride + 3 * cell_column))


@kernel
def draw_frames(
    games: np.ndarray, indices: np.ndarray, atlas: Atlas, noise_starts: np.ndarray, frames: np.ndarray
) -> None:
    for position, index in enumerate(indices):
        frame = frames[index].ravel()
        frame.fill(0)
        draw_frame(games[index], atlas, noise_starts[position], frame)


def get_noise_start(atlas: Atlas, seed: int, episode: int, step: int) -> int:
    return hash((seed, episode, step)) % (atlas.noise.size - atlas.vignette.size)


def render_games(games: np.ndarray, indices: np.ndarray, frames: np.ndarray) -> None:
    """Overwrite `frames[indices]`, which are square RGB images."""
    atlas = build_atlas(frames.shape[1])
    keys = zip(*(games[name][indices].tolist() for name in ("seed_hash", "episode", "step")), strict=True)
    draw_frames(games, indices, atlas, np.array([get_noise_start(atlas, *key) for key in keys]), frames)
