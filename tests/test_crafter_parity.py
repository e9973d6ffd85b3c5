"""`EllmCrafter-v0` under stock rules is the `crafter` package's game, step for step."""

import collections
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ellm_envs.crafter import state as crafter_state
from ellm_envs.crafter import worldgen as crafter_worldgen
from ellm_envs.crafter.env import CrafterEnv
from ellm_envs.crafter.render import build_atlas, get_noise_start
from ellm_envs.crafter.state import ARROW, COW, INVENTORY, MATERIALS, PLANT, PLAYER, RIPE_AGE, SKELETON, ZOMBIE

import crafter  # isort: skip
import opensimplex  # isort: skip
from crafter import constants, objects  # isort: skip

KINDS = {objects.Player: PLAYER, objects.Cow: COW, objects.Zombie: ZOMBIE}
KINDS |= {objects.Skeleton: SKELETON, objects.Arrow: ARROW, objects.Plant: PLANT}
MOVES = {(-1, 0): "move_left", (1, 0): "move_right", (0, -1): "move_up", (0, 1): "move_down"}


class OrderedSet(dict):
    def add(self, item):
        self[item] = None

    def remove(self, item):
        del self[item]


def make_reference(seed):
    """`crafter.Env` with two changes: chunks keep their order, and night noise is ours, not drawn from the world."""
    env = crafter.Env(seed=seed)
    world, reset_world = env._world, env._world.reset

    def reset(seed):
        reset_world(seed)
        world._chunks = collections.defaultdict(OrderedSet)

    def get_noise(*_):
        atlas = build_atlas(64)
        start = get_noise_start(atlas, seed, env._episode, env._step)
        return atlas.noise[start : start + atlas.vignette.size].reshape(atlas.vignette.shape).T

    class ViewedWorld:
        random = types.SimpleNamespace(uniform=get_noise)

        def __getattr__(self, name):
            return getattr(world, name)

        def __getitem__(self, pos):
            return world[pos]

    world.reset, env._local_view._world = reset, ViewedWorld()
    return env


def get_reference_state(env):
    def describe(obj):
        timer = min(getattr(obj, "grown", 0), RIPE_AGE) + getattr(obj, "cooldown", 0) + getattr(obj, "reload", 0)
        health = 0 if obj is env._player else obj.health
        return KINDS[type(obj)], *obj.pos, *getattr(obj, "facing", (0, 1)), health, timer

    world, player = env._world, env._player
    _, key, position, *_ = world.random.get_state()
    needs = player._hunger, player._thirst, player._fatigue, player._recover, player.sleeping, world.daylight
    tables = world._mat_map.tobytes(), list(map(describe, world.objects)), list(player.inventory.values())
    return *needs, *tables, key.tobytes(), position


def get_state(env):
    game = env.batch.games[0]
    live_objects = game["objects"][: game["object_count"]][
        ["kind", "x", "y", "facing_x", "facing_y", "health", "timer"]
    ]
    needs = [game[name] for name in ("hunger", "thirst", "fatigue", "recovery", "sleeping", "daylight")]
    tables = game["materials"].tobytes(), live_objects.tolist(), game["inventory"].tolist()
    return *needs, *tables, game["random_key"].tobytes(), game["random_position"]


def step_both(env, reference, action_name, keep_alive=False):
    """Compare everything that one step changes and returns. Return whether the episode ended."""
    if keep_alive:
        env.batch.games["inventory"][0, crafter_state.HEALTH] = reference._player.inventory["health"] = 9
    action = constants.actions.index(action_name)
    frame, reward, terminated, truncated, info = env.step(action)
    expected_frame, expected_reward, done, expected_info = reference.step(action)
    assert get_state(env) == get_reference_state(reference)
    assert (reward, terminated or truncated) == (expected_reward, done)
    assert info["truth"]["achievements"] == expected_info["achievements"]
    assert np.array_equal(frame, expected_frame)
    return done


def play_both(seed, policy, episodes, steps, keep_alive=False):
    """Return the last episode's achievements."""
    env, reference = CrafterEnv(rules="stock", actions="stock", obs="pixels"), make_reference(seed)
    for episode in range(episodes):
        np.testing.assert_array_equal(env.reset(seed=None if episode else seed)[0], reference.reset())
        for _ in range(steps):
            if step_both(env, reference, policy(reference), keep_alive):
                break
    return {name for name, count in reference._player.achievements.items() if count}


def copy_to_reference(env, seed):
    """A `crafter.Env` in the state of `env`, none of whose objects has changed chunks since the player did."""
    game, reference = env.batch.games[0], make_reference(seed)
    world = reference._world
    world.reset(0)
    world._mat_map[:] = game["materials"]
    world.random.set_state(("MT19937", game["random_key"], game["random_position"]))
    reference._episode, reference._step, reference._unlocked = 1, int(game["step"]), set()
    player = reference._player = objects.Player(world, (32, 32))
    reference._last_health = 9
    player.inventory.update(zip(INVENTORY, game["inventory"].tolist(), strict=True))
    for chunk in game["seen_chunks"][: game["seen_chunk_count"]].tolist():
        world._chunks[world.chunk_key([12 * index for index in divmod(chunk, 6)])] = OrderedSet()
    for kind, x, y, *facing, timer in game["objects"][: game["object_count"]][
        ["kind", "x", "y", "facing_x", "facing_y", "timer"]
    ].tolist():
        extra = {ZOMBIE: [player], SKELETON: [player], ARROW: [tuple(facing)]}.get(kind, [])
        obj = player if kind == PLAYER else list(KINDS)[kind](world, (x, y), *extra)
        obj.pos = (x, y)
        if kind == PLANT:
            obj.grown = timer
        world.add(obj)
    return reference


def approach(game, target):
    """The next action on a shortest way, digging where needed, to face and hit a target material or creature."""
    world, player = game._world, game._player
    start = tuple(player.pos.tolist())
    first_step, queue = {start: None}, collections.deque([start])
    while queue:
        here = queue.popleft()
        for step in MOVES:
            cell = (here[0] + step[0], here[1] + step[1])
            material, obj = world[cell]
            if cell in first_step or material is None:
                continue
            first_step[cell] = first = first_step[here] or step
            if (obj.texture if obj else material) == target:
                blocked = not player.is_free(player.pos + first, constants.walkable) or here == start
                return "do" if blocked and tuple(player.facing) == first else MOVES[first]
            if (
                material in constants.walkable
                or material == "tree"
                or (material == "stone" and player.inventory["wood_pickaxe"])
            ):
                queue.append(cell)
    return "noop"


def make_miner(rng):
    """Works up the technology tree to iron tools and a diamond, then hunts skeletons."""

    def policy(game):
        has, near = game._player.inventory, game._world.nearby(game._player.pos, 1)[0]

        def build(action, *stations):
            missing = [station for station in stations if station not in near]
            return rng.choice([f"place_{missing[0]}"] * 3 + [*MOVES.values()]) if missing else action

        if has["wood"] < (9 if not has["wood_pickaxe"] and "table" not in near else 3):
            return approach(game, "tree")
        if not has["wood_pickaxe"]:
            return build("make_wood_pickaxe", "table")
        if has["stone"] < 5 and "furnace" not in near:
            return approach(game, "stone")
        if not has["stone_pickaxe"]:
            return build("make_stone_pickaxe", "table")
        for tool in ("iron_pickaxe", "iron_sword"):
            if not has[tool]:
                missing = [ore for ore in ("coal", "iron") if not has[ore]]
                return approach(game, missing[0]) if missing else build(f"make_{tool}", "table", "furnace")
        return approach(game, "skeleton" if has["diamond"] else "diamond")

    return policy


@pytest.mark.parametrize("seed", range(2))
def test_random_play(seed):
    rng = np.random.default_rng(seed)
    play_both(seed, lambda _: rng.choice(constants.actions), episodes=3, steps=400)


@pytest.mark.slow
def test_play_that_reaches_iron_tools():
    achieved = play_both(1, make_miner(np.random.default_rng(0)), episodes=1, steps=1500, keep_alive=True)
    assert achieved >= {"make_iron_pickaxe", "make_iron_sword", "collect_diamond", "defeat_skeleton"}


COORDINATES = st.sampled_from([0, 1, 11, 12, 30, 62, 63])  # the map's edges, and a border between chunks
CELLS = st.tuples(
    st.sampled_from(MATERIALS[1:] + ("grass", "path", "table") * 3),
    st.sampled_from([None] * 8 + [COW, ZOMBIE, SKELETON, ARROW, PLANT]),
)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**40),
    position=st.tuples(COORDINATES, COORDINATES),
    step=st.integers(0, 9000),
    inventory=st.lists(st.integers(1, 9), min_size=16, max_size=16),
    cells=st.lists(CELLS, min_size=25, max_size=25),
)
def test_play_from_rich_states(seed, position, step, inventory, cells):
    env, rng = CrafterEnv(rules="stock", actions="stock", obs="pixels"), np.random.default_rng(seed)
    env.reset(seed=seed)
    game = env.batch.games[0]
    if game["object_indices"][position] < 0:
        crafter_state.move_object(game, game["objects"][PLAYER], *position)
    crafter_state.set_step(game, step)
    game["inventory"] = inventory * (rng.random(16) < [1] * 4 + [0.7] * 12)
    for (dx, dy), (material, kind) in zip(np.ndindex(5, 5), cells, strict=True):
        x, y = position[0] + dx - 2, position[1] + dy - 2
        if 0 <= min(x, y) <= max(x, y) < 64 and game["object_indices"][x, y] < 0:
            crafter_state.set_material(game, x, y, MATERIALS.index("grass" if kind else material))
            if kind:
                obj = game["objects"][crafter_state.add_object(game, kind, x, y)]
                if kind == ARROW:
                    obj["facing_x"], obj["facing_y"] = crafter_state.DIRECTIONS[rng.integers(4)]
                obj["timer"] = rng.integers(290, RIPE_AGE + 1) if kind == PLANT else 0
    reference = copy_to_reference(env, seed)
    for action_name in rng.choice([*constants.actions, *["do"] * 6], 60):
        step_both(env, reference, action_name, keep_alive=rng.random() < 0.7)


def test_noise_estimates_stay_within_half_of_their_error_bound():
    samples, lattice = crafter_worldgen.build_noise_tables()
    for seed in (0, 2**31 - 2):
        noise, simplex = np.zeros(1, crafter_worldgen.NOISE)[0], opensimplex.OpenSimplex(seed)
        crafter_worldgen.seed_noise(noise, seed, lattice)
        estimates = (noise["gradients"][samples["points"]] * samples["weights"]).sum(axis=(3, 4))
        exact = [simplex.noise3(*crafter_worldgen.get_sample_position(*index)) for index in np.ndindex(samples.shape)]
        assert abs(estimates.ravel() - exact).max() < crafter_worldgen.SAMPLE_ERROR / 2
