"""One step of Crafter: the player's actions, the creatures, and spawning. Random draws are in `crafter.Env`'s order."""

import numpy as np

from ellm_envs.crafter.state import (
    ACHIEVEMENTS,
    ARROW,
    ARROW_WALKABLE,
    CHUNK_SIZE,
    CHUNKS_PER_SIDE,
    COW,
    DAY_LENGTH,
    DIRECTIONS,
    DRINK,
    ENERGY,
    FOOD,
    FURNACE,
    GRASS,
    HEALTH,
    INVENTORY,
    LAVA,
    MATERIALS,
    MAX_COUNT,
    NO_OBJECT,
    PATH,
    PLANT,
    PLAYER,
    PLAYER_WALKABLE,
    RIPE_AGE,
    SIZE,
    SKELETON,
    STAT_COUNT,
    TABLE,
    WALKABLE,
    WATER,
    ZOMBIE,
    Game,
    Object,
    add_object,
    build_material_mask,
    compact_objects,
    constants,
    draw_integer,
    draw_uniform,
    get_chunk,
    get_material,
    get_object_index,
    is_free,
    move_object,
    remove_object,
    set_material,
    set_step,
)
from ellm_envs.jit import int64, kernel

STOCK_ACTIONS = tuple(constants.actions)
MOVE_LEFT, MOVE_DOWN, DO, SLEEP, PLACE_TABLE, PLACE_PLANT = map(
    STOCK_ACTIONS.index, ("move_left", "move_down", "do", "sleep", "place_table", "place_plant")
)
EAT_PLANT, EAT_COW, DEFEAT_ZOMBIE, DEFEAT_SKELETON, WAKE_UP = map(
    ACHIEVEMENTS.index, ("eat_plant", "eat_cow", "defeat_zombie", "defeat_skeleton", "wake_up")
)
WOOD, WOOD_SWORD, STONE_SWORD, IRON_SWORD = map(INVENTORY.index, ("wood", "wood_sword", "stone_sword", "iron_sword"))
ACTIVE_DISTANCE = 18  # objects at this distance from the player or beyond are not updated
BALANCE_PERIOD = 10  # steps between rounds of spawning and despawning
NONE = -1

# The `crafter` package's rule data as tables. Collecting is indexed by material, and recipes by stock action.
COLLECT_TOOL, COLLECT_ITEM, COLLECT_ACHIEVEMENT, COLLECT_LEAVES = np.full((4, len(MATERIALS)), NONE)
COLLECT_PROBABILITY = np.ones(len(MATERIALS))
for name, rule in constants.collect.items():
    material, (item,) = MATERIALS.index(name), rule["receive"]
    COLLECT_TOOL[material] = next(map(INVENTORY.index, rule["require"]), NONE)
    COLLECT_ITEM[material] = INVENTORY.index(item)
    COLLECT_ACHIEVEMENT[material] = ACHIEVEMENTS.index(f"collect_{item}")
    COLLECT_LEAVES[material] = MATERIALS.index(rule["leaves"])
    COLLECT_PROBABILITY[material] = rule.get("probability", 1)

STOCK_COSTS = np.zeros((len(STOCK_ACTIONS), len(INVENTORY)), np.int64)
PLACED_MATERIAL, MADE_ITEM, RECIPE_ACHIEVEMENT = np.full((3, len(STOCK_ACTIONS)), NONE)
PLACEABLE_ON, WORKSTATIONS = np.zeros((2, len(STOCK_ACTIONS), len(MATERIALS)), bool)
for verb, rules in (("place", constants.place), ("make", constants.make)):
    for name, rule in rules.items():
        action = STOCK_ACTIONS.index(f"{verb}_{name}")
        STOCK_COSTS[action] = [rule["uses"].get(item, 0) for item in INVENTORY]
        RECIPE_ACHIEVEMENT[action] = ACHIEVEMENTS.index(f"{verb}_{name}")
        PLACEABLE_ON[action] = build_material_mask(rule.get("where", []))
        WORKSTATIONS[action] = build_material_mask(rule.get("nearby", []))
        if verb == "make":
            MADE_ITEM[action] = INVENTORY.index(name)
        elif rule["type"] == "material":
            PLACED_MATERIAL[action] = MATERIALS.index(name)
PAPER_COSTS = STOCK_COSTS.copy()
PAPER_COSTS[PLACE_TABLE, WOOD] = 1
PAPER_DAMAGE = 5


@kernel
def get_player_distance(game: Game, x: int, y: int) -> int:
    player = game.objects[PLAYER]
    return abs(player.x - x) + abs(player.y - y)


@kernel
def get_direction_to_player(game: Game, obj: Object, along_long_axis: bool) -> tuple[int, int]:
    dx = game.objects[PLAYER].x - obj.x
    dy = game.objects[PLAYER].y - obj.y
    if (abs(dx) > abs(dy)) == along_long_axis:
        return np.sign(dx), 0
    return 0, np.sign(dy)


@kernel
def draw_direction(game: Game) -> tuple[int, int]:
    return DIRECTIONS[draw_integer(game, len(DIRECTIONS))]


@kernel
def try_move(game: Game, obj: Object, direction: tuple[int, int], walkable: np.ndarray) -> bool:
    x, y = obj.x + direction[0], obj.y + direction[1]
    if not is_free(game, x, y, walkable):
        return False
    move_object(game, obj, x, y)
    return True


@kernel
def deal_damage(game: Game, obj: Object, damage: int) -> None:
    if obj.kind == PLAYER:
        game.inventory[HEALTH] = max(0, game.inventory[HEALTH] - damage)
    else:
        obj.health = max(0, obj.health - damage)


# The player. Each action returns whether it took effect: whether the inventory, the faced cell or sleep changed.


@kernel
def move_player(game: Game, direction: tuple[int, int]) -> None:
    player = game.objects[PLAYER]
    player.facing_x, player.facing_y = direction
    try_move(game, player, direction, PLAYER_WALKABLE)
    if game.materials[player.x, player.y] == LAVA:
        game.inventory[HEALTH] = 0


@kernel
def get_player_damage(game: Game) -> int:
    if game.paper_rules:
        return PAPER_DAMAGE
    return (
        5
        if game.inventory[IRON_SWORD]
        else 3
        if game.inventory[STONE_SWORD]
        else 2
        if game.inventory[WOOD_SWORD]
        else 1
    )


@kernel
def eat_plant(game: Game, plant: Object) -> bool:
    if plant.timer < RIPE_AGE:
        return False
    plant.timer = 0
    game.inventory[FOOD] += 4
    game.achievements[EAT_PLANT] += 1
    return True


@kernel
def attack_creature(game: Game, creature: Object) -> bool:
    was_alive = creature.health > 0  # a creature that an arrow killed stays until its own update
    deal_damage(game, creature, get_player_damage(game))
    if creature.health > 0:
        return False
    if creature.kind != COW:
        game.achievements[DEFEAT_ZOMBIE if creature.kind == ZOMBIE else DEFEAT_SKELETON] += 1
        return was_alive
    was_hungry = game.inventory[FOOD] < MAX_COUNT
    game.inventory[FOOD] += 6
    game.hunger = 0
    game.achievements[EAT_COW] += 1
    return was_alive or was_hungry


@kernel
def collect_material(game: Game, x: int, y: int) -> bool:
    material = get_material(game, x, y)
    item, tool = COLLECT_ITEM[material], COLLECT_TOOL[material]
    if material == WATER:
        game.thirst = 0
    if item == NONE or (tool != NONE and game.inventory[tool] == 0):
        return False
    set_material(game, x, y, COLLECT_LEAVES[material])
    took_effect = COLLECT_LEAVES[material] != material
    if draw_uniform(game) <= COLLECT_PROBABILITY[material]:
        has_room = game.inventory[item] < MAX_COUNT
        game.inventory[item] += 1
        if has_room or not game.paper_rules:
            game.achievements[COLLECT_ACHIEVEMENT[material]] += 1
        took_effect |= has_room
    return took_effect


@kernel
def interact(game: Game, x: int, y: int) -> bool:
    """The stock action `do`."""
    index = get_object_index(game, x, y)
    if index == NO_OBJECT:
        return collect_material(game, x, y)
    obj = game.objects[index]
    if obj.kind == PLANT:
        return eat_plant(game, obj)
    return obj.kind != ARROW and attack_creature(game, obj)


@kernel
def get_cost(game: Game, action: int, item: int) -> int:
    return PAPER_COSTS[action, item] if game.paper_rules else STOCK_COSTS[action, item]


@kernel
def can_afford(game: Game, action: int) -> bool:
    for item in range(STAT_COUNT, len(game.inventory)):  # noqa: SIM110 (numba has no generator expressions)
        if game.inventory[item] < get_cost(game, action, item):
            return False
    return True


@kernel
def pay_for_recipe(game: Game, action: int) -> None:
    for item in range(len(game.inventory)):
        game.inventory[item] -= get_cost(game, action, item)
    game.achievements[RECIPE_ACHIEVEMENT[action]] += 1


@kernel
def place_item(game: Game, action: int, x: int, y: int) -> bool:
    if get_object_index(game, x, y) != NO_OBJECT or not PLACEABLE_ON[action, get_material(game, x, y)]:
        return False
    if not can_afford(game, action):
        return False
    pay_for_recipe(game, action)
    if action == PLACE_PLANT:
        add_object(game, int64(PLANT), x, y)
    else:
        set_material(game, x, y, PLACED_MATERIAL[action])
    return True


@kernel
def is_near_player(game: Game, material: int) -> bool:
    player = game.objects[PLAYER]
    if player.x == 0 or player.y == 0:  # Crafter's slice of the map starts at -1 there, and is empty
        return False
    for x in range(player.x - 1, player.x + 2):
        for y in range(player.y - 1, player.y + 2):
            if get_material(game, x, y) == material:
                return True
    return False


@kernel
def make_tool(game: Game, action: int) -> bool:
    for workstation in (TABLE, FURNACE):
        if WORKSTATIONS[action, workstation] and not is_near_player(game, workstation):
            return False
    if not can_afford(game, action):
        return False
    pay_for_recipe(game, action)
    game.inventory[MADE_ITEM[action]] += 1
    return True


@kernel
def apply_action(game: Game, action: int) -> bool:
    player = game.objects[PLAYER]
    x, y = player.x + player.facing_x, player.y + player.facing_y
    if MOVE_LEFT <= action <= MOVE_DOWN:
        move_player(game, DIRECTIONS[action - MOVE_LEFT])
    elif action == DO:
        return interact(game, x, y)
    elif action == SLEEP:
        game.sleeping = game.inventory[ENERGY] < MAX_COUNT
        return game.sleeping
    elif MADE_ITEM[action] != NONE:
        return make_tool(game, action)
    elif RECIPE_ACHIEVEMENT[action] != NONE:
        return place_item(game, action, x, y)
    return False


@kernel
def update_needs(game: Game) -> None:
    game.hunger += 0.5 if game.sleeping else 1
    if game.hunger > 25:
        game.hunger = 0
        game.inventory[FOOD] -= 1
    game.thirst += 0.5 if game.sleeping else 1
    if game.thirst > 20:
        game.thirst = 0
        game.inventory[DRINK] -= 1
    game.fatigue = min(game.fatigue - 1, 0) if game.sleeping else game.fatigue + 1
    if game.fatigue < -10:
        game.fatigue = 0
        game.inventory[ENERGY] += 1
    if game.fatigue > 30:
        game.fatigue = 0
        game.inventory[ENERGY] -= 1


@kernel
def update_health(game: Game) -> None:
    if game.inventory[FOOD] > 0 and game.inventory[DRINK] > 0 and (game.inventory[ENERGY] > 0 or game.sleeping):
        game.recovery += 2 if game.sleeping else 1
    else:
        game.recovery -= 0.5 if game.sleeping else 1
    if game.recovery > 25:
        game.recovery = 0
        game.inventory[HEALTH] += 1
    if game.recovery < -15:
        game.recovery = 0
        game.inventory[HEALTH] -= 1


@kernel
def update_player(game: Game, action: int) -> None:
    if game.sleeping and game.inventory[ENERGY] == MAX_COUNT:
        game.sleeping = False
        game.achievements[WAKE_UP] += 1
    if game.sleeping:
        game.aimed = game.took_effect = False
    else:
        game.took_effect = apply_action(game, action)
    update_needs(game)
    update_health(game)
    for item in range(len(game.inventory)):
        game.inventory[item] = max(0, min(game.inventory[item], MAX_COUNT))
    if game.inventory[HEALTH] < game.health_after_update:
        game.sleeping = False
    game.health_after_update = game.inventory[HEALTH]


# The other objects. A creature that dies in its update still makes its draws, and still attacks.


@kernel
def update_cow(game: Game, cow: Object) -> None:
    if cow.health == 0:
        remove_object(game, cow)
    if draw_uniform(game) < 0.5:
        try_move(game, cow, draw_direction(game), WALKABLE)


@kernel
def update_zombie(game: Game, zombie: Object) -> None:
    if zombie.health == 0:
        remove_object(game, zombie)
    if get_player_distance(game, zombie.x, zombie.y) <= 8 and draw_uniform(game) < 0.9:
        try_move(game, zombie, get_direction_to_player(game, zombie, draw_uniform(game) < 0.8), WALKABLE)
    else:
        try_move(game, zombie, draw_direction(game), WALKABLE)
    if get_player_distance(game, zombie.x, zombie.y) <= 1:
        if zombie.timer:
            zombie.timer -= 1
        else:
            deal_damage(game, game.objects[PLAYER], 7 if game.sleeping else 2)
            zombie.timer = 5


@kernel
def shoot_arrow(game: Game, skeleton: Object) -> None:
    dx, dy = get_direction_to_player(game, skeleton, True)
    if skeleton.timer == 0 and is_free(game, skeleton.x + dx, skeleton.y + dy, ARROW_WALKABLE):
        arrow = game.objects[add_object(game, int64(ARROW), skeleton.x + dx, skeleton.y + dy)]
        arrow.facing_x, arrow.facing_y = dx, dy
        skeleton.timer = 4


@kernel
def update_skeleton(game: Game, skeleton: Object) -> None:
    if skeleton.health == 0:
        remove_object(game, skeleton)
    skeleton.timer = max(0, skeleton.timer - 1)
    distance = get_player_distance(game, skeleton.x, skeleton.y)
    if distance <= 3:
        dx, dy = get_direction_to_player(game, skeleton, draw_uniform(game) < 0.6)
        if try_move(game, skeleton, (-dx, -dy), WALKABLE):
            return
    if distance <= 5 and draw_uniform(game) < 0.5:
        shoot_arrow(game, skeleton)
    elif distance <= 8 and draw_uniform(game) < 0.3:
        try_move(game, skeleton, get_direction_to_player(game, skeleton, draw_uniform(game) < 0.6), WALKABLE)
    elif draw_uniform(game) < 0.2:
        try_move(game, skeleton, draw_direction(game), WALKABLE)


@kernel
def update_arrow(game: Game, arrow: Object) -> None:
    x, y = arrow.x + arrow.facing_x, arrow.y + arrow.facing_y
    if is_free(game, x, y, ARROW_WALKABLE):
        move_object(game, arrow, x, y)
        return
    remove_object(game, arrow)
    if get_object_index(game, x, y) != NO_OBJECT:
        deal_damage(game, game.objects[get_object_index(game, x, y)], int64(2))
    elif get_material(game, x, y) in (TABLE, FURNACE):
        set_material(game, x, y, int64(PATH))


@kernel
def update_plant(game: Game, plant: Object) -> None:
    plant.timer = min(plant.timer + 1, RIPE_AGE)
    for dx, dy in DIRECTIONS:
        index = get_object_index(game, plant.x + dx, plant.y + dy)
        if index != NO_OBJECT and game.objects[index].kind in (COW, ZOMBIE, SKELETON):
            plant.health = 0
    if plant.health == 0:
        remove_object(game, plant)


# Spawning and despawning. The tables are indexed by kind.

HABITAT, SPAWN_DISTANCE, DESPAWN_DISTANCE = np.zeros((3, SKELETON + 1), np.int64)
SPAWN_PROBABILITY, DESPAWN_PROBABILITY = np.zeros((2, SKELETON + 1))
for kind, (habitat, distances, probabilities) in {
    ZOMBIE: (GRASS, (6, 0), (0.3, 0.4)),
    SKELETON: (PATH, (7, 7), (0.1, 0.1)),
    COW: (GRASS, (5, 5), (0.01, 0.1)),
}.items():
    HABITAT[kind] = habitat
    SPAWN_DISTANCE[kind], DESPAWN_DISTANCE[kind] = distances
    SPAWN_PROBABILITY[kind], DESPAWN_PROBABILITY[kind] = probabilities


@kernel
def get_population_limits(kind: int, habitat_size: int, daylight: float) -> tuple[int, int]:
    if kind == ZOMBIE:
        return 0 if habitat_size < 50 else int(3.5 - 3 * daylight), int(3.5 - 3 * daylight)
    if kind == SKELETON:
        return 0 if habitat_size < 6 else 1, 2
    return 0 if habitat_size < 30 else 1, int(1.5 + daylight)


@kernel
def spawn_creature(game: Game, chunk: int, kind: int) -> None:
    """Draw one of the chunk's habitat cells, and spawn there if it is empty and far enough from the player."""
    cells_to_skip = draw_integer(game, int64(game.material_counts[chunk, HABITAT[kind]]))
    left, top = chunk // CHUNKS_PER_SIDE * CHUNK_SIZE, chunk % CHUNKS_PER_SIDE * CHUNK_SIZE
    for x in range(left, min(left + CHUNK_SIZE, SIZE)):
        for y in range(top, min(top + CHUNK_SIZE, SIZE)):
            if game.materials[x, y] != HABITAT[kind]:
                continue
            if cells_to_skip == 0:
                if game.object_indices[x, y] == NO_OBJECT and get_player_distance(game, x, y) >= SPAWN_DISTANCE[kind]:
                    add_object(game, kind, x, y)
                return
            cells_to_skip -= 1


@kernel
def find_next_arrival(game: Game, chunk: int, kind: int, after: int) -> Object:
    """The chunk's creature of this kind whose `arrival` is the lowest above `after`."""
    found = NO_OBJECT
    for index in range(game.object_count):
        obj = game.objects[index]
        is_candidate = obj.kind == kind and not obj.removed and obj.arrival > after and get_chunk(obj.x, obj.y) == chunk
        if is_candidate and (found == NO_OBJECT or obj.arrival < game.objects[found].arrival):
            found = index
    return game.objects[found]


@kernel
def despawn_creature(game: Game, chunk: int, kind: int) -> None:
    creature = find_next_arrival(game, chunk, kind, int64(0))
    for _ in range(draw_integer(game, int64(game.kind_counts[chunk, kind]))):
        creature = find_next_arrival(game, chunk, kind, int64(creature.arrival))
    if get_player_distance(game, creature.x, creature.y) >= DESPAWN_DISTANCE[kind]:
        remove_object(game, creature)


@kernel
def balance_chunk(game: Game, chunk: int) -> None:
    for kind in (ZOMBIE, SKELETON, COW):
        minimum, maximum = get_population_limits(kind, game.material_counts[chunk, HABITAT[kind]], game.daylight)
        if game.kind_counts[chunk, kind] < minimum and draw_uniform(game) < SPAWN_PROBABILITY[kind]:
            spawn_creature(game, chunk, kind)
        elif game.kind_counts[chunk, kind] > maximum and draw_uniform(game) < DESPAWN_PROBABILITY[kind]:
            despawn_creature(game, chunk, kind)


@kernel
def compute_reward(game: Game) -> float:
    """1 if the step unlocked an achievement; under stock rules, plus a tenth of the change in health."""
    reward = 0.0 if game.paper_rules else (game.inventory[HEALTH] - game.health_after_step) / 10
    game.health_after_step = game.inventory[HEALTH]
    unlocked_count = 0
    for count in game.achievements:
        unlocked_count += count > 0
    if unlocked_count > game.unlocked_count:
        reward += 1
    game.unlocked_count = unlocked_count
    return reward


@kernel
def step_games(games: np.ndarray, indices: np.ndarray, stock_actions: np.ndarray, rewards: np.ndarray) -> None:
    for game_index in indices:
        game = games[game_index]
        set_step(game, game.step + 1)
        object_count = game.object_count  # objects that this step creates wait for the next
        update_player(game, stock_actions[game_index])
        for index in range(1, object_count):
            obj = game.objects[index]
            if get_player_distance(game, obj.x, obj.y) >= ACTIVE_DISTANCE:
                continue
            if obj.kind == COW:
                update_cow(game, obj)
            elif obj.kind == ZOMBIE:
                update_zombie(game, obj)
            elif obj.kind == SKELETON:
                update_skeleton(game, obj)
            elif obj.kind == ARROW:
                update_arrow(game, obj)
            else:
                update_plant(game, obj)
        if game.step % BALANCE_PERIOD == 0:
            for index in range(game.seen_chunk_count):
                balance_chunk(game, int64(game.seen_chunks[index]))
        if game.removed_count:
            compact_objects(game)
        rewards[game_index] = compute_reward(game)


SCATTERED_KINDS = (COW, ZOMBIE, SKELETON, PLANT)
SCATTERED_OFFSETS = (*DIRECTIONS, (-1, -1), (1, 1))
MATERIAL_COUNT = len(constants.materials)


@kernel
def scatter_games(games: np.ndarray) -> None:
    """Jump to a random time and position, with a random inventory and random things next to the player."""
    things = np.empty(len(SCATTERED_OFFSETS), np.int64)  # materials from 1, and then SCATTERED_KINDS
    for game in games:
        player = game.objects[PLAYER]
        set_step(game, draw_integer(game, int64(DAY_LENGTH)))
        while True:
            x = 2 + draw_integer(game, int64(SIZE - 4))
            y = 2 + draw_integer(game, int64(SIZE - 4))
            if try_move(game, player, (x - player.x, y - player.y), PLAYER_WALKABLE):
                break
        player.facing_x, player.facing_y = draw_direction(game)
        game.sleeping = False
        for item in range(len(game.inventory)):
            game.inventory[item] = MAX_COUNT if item < STAT_COUNT else 0
            if draw_uniform(game) < 0.6:
                game.inventory[item] = 1 + draw_integer(game, int64(MAX_COUNT))
        for index in range(len(DIRECTIONS)):
            things[index] = 1 + draw_integer(game, MATERIAL_COUNT + len(SCATTERED_KINDS))
        things[-2], things[-1] = TABLE, FURNACE
        for index, (dx, dy) in enumerate(SCATTERED_OFFSETS):
            if game.object_indices[x + dx, y + dy] != NO_OBJECT or draw_uniform(game) < 0.3:
                continue
            if things[index] <= MATERIAL_COUNT:
                set_material(game, x + dx, y + dy, things[index])
                continue
            kind = SCATTERED_KINDS[things[index] - MATERIAL_COUNT - 1]
            set_material(game, x + dx, y + dy, PATH if kind == SKELETON else GRASS)
            obj = game.objects[add_object(game, kind, x + dx, y + dy)]
            age = draw_integer(game, int64(2 * DAY_LENGTH))
            obj.timer = min(age, RIPE_AGE) if kind == PLANT else 0
