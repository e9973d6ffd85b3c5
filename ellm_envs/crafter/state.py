"""The record that holds one Crafter game, its random generator, and the operations that keep its tables consistent."""

from typing import Any

import numpy as np

from ellm_envs.jit import kernel

from crafter import constants  # isort: skip

Game = Any  # a record of GAME
Object = Any  # a record of OBJECT

SIZE = 64  # cells along a side of the map
CHUNK_SIZE = 12
CHUNKS_PER_SIDE = -(-SIZE // CHUNK_SIZE)
CHUNK_COUNT = CHUNKS_PER_SIDE**2
DAY_LENGTH = 300
MAX_OBJECTS = 2048  # a world starts with about 80; `add_object` raises beyond this
NO_OBJECT = -1

MATERIALS = (None, *constants.materials)  # None lies beyond the map's edge
OUTSIDE, WATER, GRASS, STONE, PATH, SAND, TREE, LAVA, COAL, IRON, DIAMOND, TABLE, FURNACE = map(
    MATERIALS.index,
    (None, "water", "grass", "stone", "path", "sand", "tree", "lava", "coal", "iron", "diamond", "table", "furnace"),
)
INVENTORY = tuple(constants.items)
HEALTH, FOOD, DRINK, ENERGY = map(INVENTORY.index, ("health", "food", "drink", "energy"))
STAT_COUNT = 4  # the inventory starts with these four
MAX_COUNT = 9
ACHIEVEMENTS = tuple(constants.achievements)

PLAYER, COW, ZOMBIE, SKELETON, ARROW, PLANT = OBJECT_KINDS = range(6)  # the player is also object 0
INITIAL_HEALTH = (0, 3, 5, 3, 0, 1)  # by kind; the player's health is in the inventory
RIPE_AGE = 301
DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))  # left, right, up, down


def build_material_mask(names: list[str]) -> np.ndarray:
    return np.array([material in names for material in MATERIALS])


WALKABLE = build_material_mask(constants.walkable)
PLAYER_WALKABLE = build_material_mask([*constants.walkable, "lava"])
ARROW_WALKABLE = build_material_mask([*constants.walkable, "water", "lava"])

TWISTER_SIZE, TWISTER_SHIFT = 624, 397  # MT19937, as in `np.random.RandomState`
OBJECT = np.dtype(
    [
        ("arrival", "i4"),  # when it entered its chunk, which orders the chunk's creatures
        ("timer", "i2"),  # a zombie's cooldown, a skeleton's reload time or a plant's age
        *[(name, "i1") for name in ("kind", "x", "y", "facing_x", "facing_y", "health")],
        ("removed", "?"),
    ],
    align=True,
)
GAME = np.dtype(
    [
        *[(name, "i8") for name in ("seed_hash", "episode", "step")],
        *[(name, "f8") for name in ("daylight", "hunger", "thirst", "fatigue", "recovery")],
        *[(name, "i8") for name in ("health_after_update", "health_after_step", "unlocked_count")],
        *[(name, "i8") for name in ("object_count", "removed_count", "arrival_count", "seen_chunk_count")],
        *[(name, "i8") for name in ("random_position", "action_name")],
        *[(name, "?") for name in ("paper_rules", "sleeping", "aimed", "took_effect")],
        ("inventory", "i2", (len(INVENTORY),)),
        ("achievements", "i4", (len(ACHIEVEMENTS),)),
        ("seen_chunks", "i1", (CHUNK_COUNT,)),  # in the order in which they first held an object
        ("is_chunk_seen", "u1", (CHUNK_COUNT,)),
        ("material_counts", "i2", (CHUNK_COUNT, len(MATERIALS))),
        ("kind_counts", "i2", (CHUNK_COUNT, len(OBJECT_KINDS))),
        ("random_key", "u4", (TWISTER_SIZE,)),
        ("materials", "u1", (SIZE, SIZE)),  # by x and y
        ("object_indices", "i2", (SIZE, SIZE)),
        ("objects", OBJECT, (MAX_OBJECTS,)),  # in creation order
    ],
    align=True,
)


@kernel
def seed_random(game: Game, seed: int) -> None:
    for index in range(TWISTER_SIZE):
        game.random_key[index] = seed
        seed = (1812433253 * (seed ^ (seed >> 30)) + index + 1) & 0xFFFFFFFF
    game.random_position = TWISTER_SIZE


@kernel
def twist_random_key(game: Game) -> None:
    key = game.random_key
    for index in range(TWISTER_SIZE):
        following = index + 1 if index + 1 < TWISTER_SIZE else 0
        shifted = index + TWISTER_SHIFT - (0 if index + TWISTER_SHIFT < TWISTER_SIZE else TWISTER_SIZE)
        bits = (key[index] & 0x80000000) | (key[following] & 0x7FFFFFFF)
        key[index] = key[shifted] ^ (bits >> 1) ^ (-(bits & 1) & 0x9908B0DF)
    game.random_position = 0


@kernel
def draw_uint32(game: Game) -> int:
    if game.random_position == TWISTER_SIZE:
        twist_random_key(game)
    bits: Any = np.int64(game.random_key[game.random_position])
    game.random_position += 1
    bits ^= bits >> 11
    bits ^= (bits << 7) & 0x9D2C5680
    bits ^= (bits << 15) & 0xEFC60000
    return bits ^ (bits >> 18)


@kernel
def draw_uniform(game: Game) -> float:
    """`RandomState.uniform()`: 53 bits from two draws."""
    high = draw_uint32(game) >> 5
    low = draw_uint32(game) >> 6
    return (high * 2.0**26 + low) / 2.0**53


@kernel
def draw_integer(game: Game, count: int) -> int:
    """`RandomState.randint(count)`: masked rejection sampling, with no draw for a count of 1."""
    mask = 0
    while mask < count - 1:
        mask = 2 * mask + 1
    while mask:
        value = draw_uint32(game) & mask
        if value < count:
            return value
    return 0


@kernel
def get_chunk(x: int, y: int) -> int:
    return x // CHUNK_SIZE * CHUNKS_PER_SIDE + y // CHUNK_SIZE


@kernel
def get_material(game: Game, x: int, y: int) -> int:
    return game.materials[x, y] if 0 <= x < SIZE and 0 <= y < SIZE else OUTSIDE


@kernel
def set_material(game: Game, x: int, y: int, material: int) -> None:
    game.material_counts[get_chunk(x, y), game.materials[x, y]] -= 1
    game.material_counts[get_chunk(x, y), material] += 1
    game.materials[x, y] = material


@kernel
def get_object_index(game: Game, x: int, y: int) -> int:
    return game.object_indices[x, y] if 0 <= x < SIZE and 0 <= y < SIZE else NO_OBJECT


@kernel
def is_free(game: Game, x: int, y: int, walkable: np.ndarray) -> bool:
    return walkable[get_material(game, x, y)] and get_object_index(game, x, y) == NO_OBJECT


@kernel
def enter_chunk(game: Game, obj: Object) -> None:
    chunk = get_chunk(obj.x, obj.y)
    if not game.is_chunk_seen[chunk]:
        game.is_chunk_seen[chunk] = True
        game.seen_chunks[game.seen_chunk_count] = chunk
        game.seen_chunk_count += 1
    game.kind_counts[chunk, obj.kind] += 1
    game.arrival_count += 1
    obj.arrival = game.arrival_count


@kernel
def add_object(game: Game, kind: int, x: int, y: int) -> int:
    """Create an object on an empty cell, and return its index."""
    index = game.object_count
    if index == MAX_OBJECTS:
        raise OverflowError("a Crafter world holds more than MAX_OBJECTS objects")
    game.object_count += 1
    game.object_indices[x, y] = index
    obj = game.objects[index]
    obj.kind, obj.x, obj.y = kind, x, y
    obj.facing_x, obj.facing_y = 0, 1
    obj.health, obj.timer, obj.removed = INITIAL_HEALTH[kind], 0, False
    enter_chunk(game, obj)
    return index


@kernel
def remove_object(game: Game, obj: Object) -> None:
    """Take the object off the map. Its slot stays until `compact_objects`, so that indices hold during a step."""
    obj.removed = True
    game.removed_count += 1
    game.object_indices[obj.x, obj.y] = NO_OBJECT
    game.kind_counts[get_chunk(obj.x, obj.y), obj.kind] -= 1


@kernel
def move_object(game: Game, obj: Object, x: int, y: int) -> None:
    if obj.removed:
        return
    old_chunk = get_chunk(obj.x, obj.y)
    index = game.object_indices[obj.x, obj.y]
    game.object_indices[obj.x, obj.y] = NO_OBJECT
    game.object_indices[x, y] = index
    obj.x, obj.y = x, y
    if get_chunk(x, y) != old_chunk:
        game.kind_counts[old_chunk, obj.kind] -= 1
        enter_chunk(game, obj)


@kernel
def compact_objects(game: Game) -> None:
    kept_count = 0
    for index in range(game.object_count):
        obj = game.objects[index]
        if not obj.removed:
            game.object_indices[obj.x, obj.y] = kept_count
            game.objects[kept_count] = obj
            kept_count += 1
    game.object_count = kept_count
    game.removed_count = 0


@kernel
def set_step(game: Game, step: int) -> None:
    game.step = step
    game.daylight = 1 - abs(np.cos(np.pi * ((step / DAY_LENGTH) % 1 + 0.3))) ** 3.0
