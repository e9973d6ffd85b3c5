"""Crafter's world generator: the same noise, thresholds and random draws, in the same order.

Every world samples OpenSimplex noise at the same points, and only the gradients on the lattice depend on the seed.
So each sample is estimated from a precomputed table of lattice weights. An estimate that lies within its error bound
of a threshold is replaced by `opensimplex`'s own value, so that every comparison has Crafter's outcome.
"""

import functools
import math
from typing import Any

import numpy as np

from ellm_envs.crafter.state import (
    COAL,
    COW,
    DIAMOND,
    GRASS,
    INVENTORY,
    IRON,
    LAVA,
    MAX_COUNT,
    NO_OBJECT,
    PATH,
    PLAYER,
    SAND,
    SIZE,
    SKELETON,
    STONE,
    TREE,
    WALKABLE,
    WATER,
    ZOMBIE,
    Game,
    add_object,
    constants,
    draw_integer,
    draw_uniform,
    get_chunk,
    seed_random,
    set_step,
)
from ellm_envs.jit import int64, kernel

from opensimplex.constants import GRADIENTS3, NORM_CONSTANT3, SQUISH_CONSTANT3, STRETCH_CONSTANT3  # isort: skip
from opensimplex.internals import _noise3  # isort: skip

Noise = Any  # a record of NOISE
CENTRE = SIZE // 2
INITIAL_INVENTORY = np.array([constants.items[item]["initial"] for item in INVENTORY])

# The noise layers: the z coordinate and the period of each.
LAYERS = ((8, 3), (3, 15), (3, 5), (0, 15), (0, 5), (6, 7), (7, 3), (7, 3), (1, 8), (2, 6), (6, 5), (4, 9), (5, 7))
SPAWN, WATER_COARSE, WATER_FINE, HEIGHT_COARSE, HEIGHT_FINE, CAVES = range(6)
HORIZONTAL_TUNNELS, VERTICAL_TUNNELS, COAL_SEAMS, IRON_SEAMS, LAVA_POOLS, BEACHES, FORESTS = range(6, len(LAYERS))

# OpenSimplex skips some lattice points whose weight is tiny, and the table does not. A test checks this bound.
SAMPLE_ERROR = 5e-4
TERRAIN_ERROR = 5 * SAMPLE_ERROR  # of the sums in `compute_terrain`
SPAWN_RADIUS = 17  # beyond it, the spawn area's weight is under 2e-5
MAX_NEIGHBOURS = 8  # lattice points that reach one sample
MAX_LATTICE_POINTS = 2**12

# A sample is the sum over its lattice points of gradient · weights.
SAMPLE = np.dtype([("weights", "f4", (MAX_NEIGHBOURS, 3)), ("points", "u2", (MAX_NEIGHBOURS,))], align=True)
NOISE = np.dtype(
    [
        ("permutation", "i8", (256,)),
        ("gradient_indices", "i8", (256,)),
        ("gradients", "f4", (MAX_LATTICE_POINTS, 3)),
    ],
    align=True,
)


@kernel
def get_sample_position(layer: int, x: int, y: int) -> tuple[float, float, float]:
    z, period = LAYERS[layer]
    if layer == HORIZONTAL_TUNNELS:
        return 2 * x / period, y / 5 / period, float(z)
    if layer == VERTICAL_TUNNELS:
        return x / 5 / period, 2 * y / period, float(z)
    return x / period, y / period, float(z)


@kernel
def find_neighbours(layer: int, coordinates: np.ndarray, weights: np.ndarray) -> None:
    """Fill in, for each cell, the lattice points within reach of its sample and their weights."""
    for cell in range(SIZE * SIZE):
        x, y, z = get_sample_position(layer, cell // SIZE, cell % SIZE)
        stretch = (x + y + z) * STRETCH_CONSTANT3
        base_i, base_j, base_k = math.floor(x + stretch), math.floor(y + stretch), math.floor(z + stretch)
        count = 0
        for i in range(base_i - 1, base_i + 3):
            for j in range(base_j - 1, base_j + 3):
                for k in range(base_k - 1, base_k + 3):
                    squish = (i + j + k) * SQUISH_CONSTANT3
                    dx, dy, dz = x - i - squish, y - j - squish, z - k - squish
                    attenuation = 2 - dx * dx - dy * dy - dz * dz
                    if attenuation > 0:
                        coordinates[cell, count] = (i & 0xFF) << 16 | (j & 0xFF) << 8 | k & 0xFF
                        for axis, offset in enumerate((dx, dy, dz)):
                            weights[cell, count, axis] = attenuation**4 * offset / NORM_CONSTANT3
                        count += 1


@functools.cache
def build_noise_tables() -> tuple[np.ndarray, np.ndarray]:
    """The samples by layer, x and y; and the packed coordinates of the lattice points that they index."""
    coordinates = np.zeros((len(LAYERS), SIZE * SIZE, 16), np.int64)
    weights = np.zeros((*coordinates.shape, 3), np.float32)
    for layer in range(len(LAYERS)):
        find_neighbours(layer, coordinates[layer], weights[layer])
    strongest = np.argsort(-np.einsum("...i,...i", weights, weights), kind="stable")[..., :MAX_NEIGHBOURS]
    lattice, points = np.unique(np.take_along_axis(coordinates, strongest, axis=2), return_inverse=True)
    assert len(lattice) <= MAX_LATTICE_POINTS
    samples = np.empty(coordinates.shape[:2], SAMPLE)
    samples["points"] = points
    samples["weights"] = np.take_along_axis(weights, strongest[..., None], axis=2)
    return samples.reshape(len(LAYERS), SIZE, SIZE), lattice


@kernel
def seed_noise(noise: Noise, seed: int, lattice: np.ndarray) -> None:
    """Shuffle the permutation as `OpenSimplex(seed)` does, and look up the gradient of every lattice point."""
    permutation, source = noise.permutation, np.arange(256)
    for index in range(258, -1, -1):
        seed = seed * 6364136223846793005 + 1442695040888963407  # wraps at 64 bits
        if index < 256:  # the first three values are discarded
            chosen = (seed % (index + 1) + 31) % (index + 1)
            permutation[index] = source[chosen]
            noise.gradient_indices[index] = source[chosen] % (len(GRADIENTS3) // 3) * 3
            source[chosen] = source[index]
    for point, packed in enumerate(lattice):
        i, j, k = packed >> 16, packed >> 8, packed
        gradient = noise.gradient_indices[(permutation[(permutation[i] + j) & 0xFF] + k) & 0xFF]
        for axis in range(3):
            noise.gradients[point, axis] = GRADIENTS3[gradient + axis]


@kernel
def estimate_noise(noise: Noise, sample: Any) -> float:
    value = np.float32(0)
    for index in range(MAX_NEIGHBOURS):
        point = sample.points[index]
        value += (
            noise.gradients[point, 0] * sample.weights[index, 0]
            + noise.gradients[point, 1] * sample.weights[index, 1]
            + noise.gradients[point, 2] * sample.weights[index, 2]
        )
    return np.float64(value)


@kernel
def compute_noise(noise: Noise, layer: int, x: int, y: int) -> float:
    position_x, position_y, position_z = get_sample_position(layer, x, y)
    return _noise3(position_x, position_y, position_z, noise.permutation, noise.gradient_indices)


@kernel
def get_spawn_weight(distance: float, spawn_noise: float) -> float:
    return 1 / (1 + np.exp(-(4 - distance + 2 * spawn_noise)))


@kernel
def compute_terrain(spawn: float, water: tuple[float, float], height: tuple[float, float]) -> tuple[float, float]:
    """The wetness and the height of a cell, from its spawn weight and its coarse and fine noise."""
    wetness = water[0] + 0.15 * water[1] + 0.1 - 2 * spawn
    return wetness, (height[0] + 0.3 * height[1]) / 1.3 - (4 * spawn + 0.3 * wetness)


@kernel
def is_ambiguous(spawn: float, wetness: float, height: float) -> bool:
    """Whether an estimate is too near to one of the thresholds in `generate_world` to decide the comparison."""
    gap = min(abs(spawn - 0.5), abs(wetness - 0.25), abs(wetness - 0.3), abs(wetness - 0.35))
    return min(gap, abs(height - 0.15), abs(height - 0.18), abs(height - 0.3)) < TERRAIN_ERROR


@kernel
def clear_game(game: Game) -> None:
    game.hunger = game.thirst = game.fatigue = game.recovery = 0
    game.health_after_update = game.health_after_step = MAX_COUNT
    game.unlocked_count = game.object_count = game.removed_count = game.arrival_count = game.seen_chunk_count = 0
    game.action_name = 0
    game.sleeping = game.aimed = game.took_effect = False
    for item, count in enumerate(INITIAL_INVENTORY):
        game.inventory[item] = count
    game.achievements.fill(0)
    game.is_chunk_seen.fill(False)
    game.material_counts.fill(0)
    game.kind_counts.fill(0)
    game.object_indices.fill(NO_OBJECT)
    set_step(game, int64(0))


@kernel
def generate_world(
    games: np.ndarray, index: int, world_seed: int, scratch: np.ndarray, samples: np.ndarray, lattice: np.ndarray
) -> None:
    """Start an episode in `games[index]`. `scratch` holds one record of NOISE."""
    game, noise = games[index], scratch[0]
    clear_game(game)
    seed_random(game, world_seed)
    seed_noise(noise, draw_integer(game, int64(2**31 - 1)), lattice)
    is_tunnel = np.zeros((SIZE, SIZE), np.bool_)

    def estimate(layer: int, x: int, y: int) -> float:
        return estimate_noise(noise, samples[layer, x, y])

    def compute(layer: int, x: int, y: int) -> float:
        return compute_noise(noise, int64(layer), x, y)

    def exceeds(layer: int, x: int, y: int, threshold: float) -> bool:
        value = estimate(layer, x, y)
        return (compute(layer, x, y) if abs(value - threshold) < SAMPLE_ERROR else value) > threshold

    for x in range(SIZE):
        for y in range(SIZE):
            distance = np.sqrt((x - CENTRE) ** 2 + (y - CENTRE) ** 2)
            spawn = get_spawn_weight(distance, estimate(SPAWN, x, y)) if distance < SPAWN_RADIUS else 0.0
            water_noise = estimate(WATER_COARSE, x, y), estimate(WATER_FINE, x, y)
            height_noise = estimate(HEIGHT_COARSE, x, y), estimate(HEIGHT_FINE, x, y)
            wetness, height = compute_terrain(spawn, water_noise, height_noise)
            if is_ambiguous(spawn, wetness, height):
                spawn = get_spawn_weight(distance, compute(SPAWN, x, y))
                water_noise = compute(WATER_COARSE, x, y), compute(WATER_FINE, x, y)
                height_noise = compute(HEIGHT_COARSE, x, y), compute(HEIGHT_FINE, x, y)
                wetness, height = compute_terrain(spawn, water_noise, height_noise)

            if spawn > 0.5:
                material = GRASS
            elif height <= 0.15:
                if 0.25 < wetness <= 0.35 and exceeds(BEACHES, x, y, -0.2):
                    material = SAND
                elif wetness > 0.3:
                    material = WATER
                else:
                    material = TREE if exceeds(FORESTS, x, y, 0.0) and draw_uniform(game) > 0.8 else GRASS
            elif height > 0.3 and exceeds(CAVES, x, y, 0.15):
                material = PATH
            elif exceeds(HORIZONTAL_TUNNELS, x, y, 0.4) or exceeds(VERTICAL_TUNNELS, x, y, 0.4):
                material = PATH
                is_tunnel[x, y] = True
            elif exceeds(COAL_SEAMS, x, y, 0.0) and draw_uniform(game) > 0.85:
                material = COAL
            elif exceeds(IRON_SEAMS, x, y, 0.4) and draw_uniform(game) > 0.75:
                material = IRON
            elif height > 0.18 and draw_uniform(game) > 0.994:
                material = DIAMOND
            else:
                material = LAVA if height > 0.3 and exceeds(LAVA_POOLS, x, y, 0.35) else STONE
            game.materials[x, y] = material
            game.material_counts[get_chunk(x, y), material] += 1
    populate_world(game, is_tunnel)


@kernel
def populate_world(game: Game, is_tunnel: np.ndarray) -> None:
    add_object(game, int64(PLAYER), int64(CENTRE), int64(CENTRE))
    for x in range(SIZE):
        for y in range(SIZE):
            if not WALKABLE[game.materials[x, y]]:
                continue
            squared_distance = (x - CENTRE) ** 2 + (y - CENTRE) ** 2
            if squared_distance > 3**2 and game.materials[x, y] == GRASS and draw_uniform(game) > 0.985:
                kind = COW
            elif squared_distance > 10**2 and draw_uniform(game) > 0.993:
                kind = ZOMBIE
            elif is_tunnel[x, y] and draw_uniform(game) > 0.95:
                kind = SKELETON
            else:
                continue
            add_object(game, kind, x, y)
