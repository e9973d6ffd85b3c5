"""`EllmCrafter-v0`: Crafter's observations and facts, as a vector environment and as a single one."""

import functools
import itertools
from typing import Any

import gymnasium as gym
import numpy as np

from ellm_envs.crafter.render import CODES, COLUMNS, ROWS, get_code, render_games
from ellm_envs.crafter.rules import (
    COLLECT_TOOL,
    DO,
    NONE,
    STOCK_ACTIONS,
    WORKSTATIONS,
    can_afford,
    scatter_games,
    step_games,
)
from ellm_envs.crafter.state import (
    ACHIEVEMENTS,
    ENERGY,
    GAME,
    HEALTH,
    INVENTORY,
    MATERIALS,
    MAX_COUNT,
    PLANT,
    PLAYER,
    STAT_COUNT,
)
from ellm_envs.crafter.worldgen import NOISE, build_noise_tables, generate_world
from ellm_envs.crafter_names import (
    ACTION_NAMES,
    ACTIONS,
    FEELINGS,
    HAS_RULE,
    ITEMS,
    PHRASES,
    RULES,
    SUBJECTS,
    TARGET_OF_CODE,
    TARGETS,
    THINGS,
    resolve_action,
)
from ellm_envs.jit import kernel
from ellm_envs.vector import BatchedSimulator, Info, SingleSimulator, check_choice, get_make_step_limit

MAX_EPISODE_STEPS = {"paper": 400, "stock": 10_000}
FRAME_SIZE, VIDEO_SIZE = 64, 288
VIEW_SIZE = COLUMNS * ROWS
SYMBOLIC_SIZE = VIEW_SIZE + len(INVENTORY) + 1  # the view's codes, the inventory's counts, and daylight
FACTS = np.dtype(  # masks are bytes, as numba has no nested arrays of bool
    [
        ("symbolic_obs", "u1", (SYMBOLIC_SIZE,)),
        ("visible", "u1", (len(TARGETS),)),
        ("target", "u1", (len(TARGETS),)),
        ("feasible", "u1", (len(PHRASES),)),
        *[(name, "?") for name in ("aimed", "has_rule", "took_effect")],
        ("achievements", "i4", (len(ACHIEVEMENTS),)),
        *[(name, "i8") for name in ("action_name", "step", "health_change")],
        ("daylight", "f8"),
    ],
    align=True,
)


def describe_requirements(pair: str) -> tuple[int, int, int, int]:
    """A pair's index in PHRASES, its stock action, its tool, and a bit mask of the codes that must be in view."""
    action, tool = STOCK_ACTIONS.index(RULES[pair]), NONE
    codes = WORKSTATIONS[action].nonzero()[0].tolist()
    if action == DO:
        codes = [CODES.index(pair.split()[1].replace("plant", "plant-ripe"))]
        tool = COLLECT_TOOL[codes[0]] if codes[0] < len(MATERIALS) else NONE
    return PHRASES.index(pair), action, int(tool), sum(1 << code for code in codes)


REQUIREMENTS = np.array([describe_requirements(pair) for pair in RULES])
SLEEP_PHRASE = PHRASES.index("sleep")


@kernel
def get_target(game: Any) -> int:
    player = game.objects[PLAYER]
    return TARGET_OF_CODE[get_code(game, player.x + player.facing_x, player.y + player.facing_y)]


@kernel
def resolve_actions(games: np.ndarray, actions: np.ndarray, action_table: np.ndarray) -> None:
    """Record each action's name and aim, and replace it by the stock action that it stands for."""
    for index, game in enumerate(games):
        action, target = actions[index], get_target(game)
        actions[index], game.action_name, game.aimed = action_table[action, target]


@kernel
def observe_games(games: np.ndarray, indices: np.ndarray, all_facts: np.ndarray) -> None:
    for index in indices:
        game, facts = games[index], all_facts[index]
        player = game.objects[PLAYER]
        facts.visible.fill(False)
        code_bits = 0
        for column in range(COLUMNS):
            for row in range(ROWS):
                code = get_code(game, player.x + column - COLUMNS // 2, player.y + row - ROWS // 2)
                facts.symbolic_obs[column * ROWS + row] = code
                facts.visible[TARGET_OF_CODE[code]] = True
                code_bits |= 1 << code
        for item, count in enumerate(game.inventory):
            facts.symbolic_obs[VIEW_SIZE + item] = count
        facts.symbolic_obs[-1] = np.rint(9 * game.daylight)
        facts.target.fill(False)
        facts.target[get_target(game)] = True
        facts.step, facts.daylight = game.step, game.daylight
        facts.action_name, facts.has_rule = game.action_name, HAS_RULE[game.action_name]
        facts.aimed, facts.took_effect = game.aimed, game.took_effect
        for achievement, count in enumerate(game.achievements):
            facts.achievements[achievement] = count
        facts.feasible.fill(False)
        facts.feasible[SLEEP_PHRASE] = game.inventory[ENERGY] < MAX_COUNT
        for phrase, action, tool, required_bits in REQUIREMENTS:
            if code_bits & required_bits == required_bits and (tool == NONE or game.inventory[tool] > 0):
                facts.feasible[phrase] = action == DO or can_afford(game, action)


@functools.cache
def build_action_table(actions: str) -> np.ndarray:
    return np.array([[resolve_action(action, target) for target in TARGETS] for action in ACTIONS[actions]])


class CrafterVectorEnv(BatchedSimulator):
    """Crafter under the ELLM paper's rules or its own."""

    state_names, facts_dtype = ("games",), FACTS
    subjects = SUBJECTS  # the names of the columns of each mask in `info`
    view_shape, code_count, background = (COLUMNS, ROWS), len(CODES), CODES.index("grass")
    moves = range(1, 5)  # the actions that only move
    fingerprint = ""  # a digest of the files that the world is read from: none

    def __init__(
        self,
        num_envs: int = 1,
        rules: str = "paper",
        actions: str = "verb-noun",
        obs: str = "symbolic",
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        threads: int = 1,
    ) -> None:
        check_choice("rules", rules, tuple(MAX_EPISODE_STEPS))
        check_choice("actions", actions, tuple(ACTIONS))
        check_choice("obs", obs, ("symbolic", "pixels"))
        self.is_pixels = obs == "pixels"
        if self.is_pixels:
            space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        else:
            high = np.array([len(CODES) - 1] * VIEW_SIZE + [MAX_COUNT] * (SYMBOLIC_SIZE - VIEW_SIZE), np.uint8)
            space = gym.spaces.Box(np.zeros_like(high), high, dtype=np.uint8)
        step_limit = MAX_EPISODE_STEPS[rules] if max_episode_steps is None else max_episode_steps
        super().__init__(num_envs, space, ACTIONS[actions], step_limit, threads, render_mode)
        self.action_table = build_action_table(actions)
        self.games = np.zeros(num_envs, GAME)
        self.games["paper_rules"] = rules == "paper"
        self.health_changes = np.zeros(num_envs, np.int64)  # in the last step; not part of the saved state

    def start_episode(self, index: int, seed: int, episode_number: int) -> None:
        """The series of worlds is that of `crafter.Env(seed=seed)`."""
        self.games["seed_hash"][index], self.games["episode"][index] = hash(seed), episode_number
        world_seed = hash((seed, episode_number)) % (2**31 - 1)
        generate_world(self.games, index, world_seed, np.empty(1, NOISE), *build_noise_tables())
        self.health_changes[index] = 0

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rewards = np.empty(self.num_envs)
        health = self.games["inventory"][:, HEALTH]  # a view, which the step updates
        previous_health = health.copy()
        resolve_actions(self.games, actions, self.action_table)
        self.run_threaded(lambda indices: step_games(self.games, indices, actions, rewards), self.all_indices)
        self.health_changes[:] = health - previous_health
        return rewards, health == 0, self.games["step"]

    def observe(self, indices: np.ndarray, obs: np.ndarray, facts: np.ndarray) -> None:
        observe_games(self.games, indices, facts)
        facts["health_change"][indices] = self.health_changes[indices]
        if self.is_pixels:
            render_games(self.games, indices, obs)
        else:
            obs[indices] = facts["symbolic_obs"][indices]

    def build_info(self, facts: np.ndarray) -> Info:
        counts = facts["symbolic_obs"][:, VIEW_SIZE:-1]
        return {
            "visible": facts["visible"][:, : len(THINGS)].view(bool),
            "target": facts["target"][:, : len(THINGS)].view(bool),
            "carried": counts[:, STAT_COUNT:] > 0,
            "feelings": counts[:, :STAT_COUNT] < MAX_COUNT,
            "counts": counts[:, STAT_COUNT:],
            "daylight": facts["daylight"],
            "health_change": facts["health_change"],
            "step": facts["step"],
            "state_key": facts["symbolic_obs"][:, :-1],
            "action": {
                "name": facts["action_name"],
                "aimed": facts["aimed"],
                "has_rule": facts["has_rule"],
                "took_effect": facts["took_effect"],
            },
            "truth": {"achievements": facts["achievements"], "feasible": facts["feasible"].view(bool)},
        }

    def render_frame(self, index: int) -> np.ndarray:
        frames = np.empty((1, VIDEO_SIZE, VIDEO_SIZE, 3), np.uint8)
        render_games(self.games[index : index + 1], np.arange(1), frames)
        return frames[0]

    def check_state(self, arrays: dict[str, np.ndarray]) -> None:
        if (arrays["games"]["paper_rules"] != self.games["paper_rules"]).any():
            rules = "paper" if self.games["paper_rules"][0] else "stock"
            raise ValueError(f"the saved state has other rules than this environment's rules={rules!r}")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.health_changes[:] = 0

    def scatter(self) -> tuple[np.ndarray, Info]:
        """Jump to a random situation in each world, as a source of varied frames."""
        if not self.episode_counts.all():
            raise gym.error.ResetNeeded("call reset() before scatter()")
        scatter_games(self.games)
        self.games["action_name"], self.games["aimed"], self.games["took_effect"] = 0, False, False
        self.health_changes[:] = 0
        return self.get_observation()

    def get_plants(self, index: int) -> set[tuple[int, int]]:
        """Where plants grow in one world, as (x, y)."""
        objects = self.games["objects"][index, : self.games["object_count"][index]]
        return set(objects[objects["kind"] == PLANT][["x", "y"]].tolist())


FEASIBLE_ORDER = [(PHRASES.index(phrase), phrase) for phrase in (*RULES, "sleep")]


class CrafterEnv(SingleSimulator):
    """One Crafter game. docs/environments.md describes `info`."""

    def __init__(
        self,
        rules: str = "paper",
        actions: str = "verb-noun",
        obs: str = "symbolic",
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        step_limit = get_make_step_limit() if max_episode_steps is None else max_episode_steps
        super().__init__(CrafterVectorEnv(1, rules, actions, obs, render_mode, step_limit))

    def scatter(self) -> tuple[np.ndarray, Info]:
        """Jump to a random situation in this world, as a source of varied frames."""
        self.batch.scatter()
        return self.get_observation()

    def name_facts(self, facts: Any) -> Info:
        counts, feasible = facts["symbolic_obs"][VIEW_SIZE:-1].tolist(), facts["feasible"].tolist()
        return {
            "visible": tuple(itertools.compress(THINGS, facts["visible"].tolist())),
            "target": TARGETS[facts["target"].argmax()],
            "carried": tuple(itertools.compress(ITEMS, counts[STAT_COUNT:])),
            "feelings": tuple(feeling for feeling, count in zip(FEELINGS, counts, strict=False) if count < MAX_COUNT),
            "action": {
                "name": ACTION_NAMES[facts["action_name"]],
                **{name: bool(facts[name]) for name in ("aimed", "has_rule", "took_effect")},
            },
            "truth": {
                "achievements": dict(zip(ACHIEVEMENTS, facts["achievements"].tolist(), strict=True)),
                "feasible": tuple(phrase for index, phrase in FEASIBLE_ORDER if feasible[index]),
            },
        }
