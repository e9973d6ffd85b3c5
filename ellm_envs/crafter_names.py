"""Crafter's vocabulary: the names of things, items and actions, and what each action means to the game."""

from collections.abc import Sequence

import numpy as np

from ellm_envs.crafter.render import CODES
from ellm_envs.crafter.rules import STOCK_ACTIONS
from ellm_envs.crafter.state import INVENTORY, STAT_COUNT

VERBS = ("mine", "eat", "attack", "chop", "drink", "place", "make")
TOOLS = tuple(f"{material} {tool}" for tool in ("pickaxe", "sword") for material in ("wood", "stone", "iron"))
NOUNS = (
    *("zombie", "skeleton", "cow", "tree", "stone", "coal", "iron", "diamond", "water", "grass"),
    *("crafting table", "furnace", "plant", *TOOLS),
)
PHRASES = ("sleep", *(f"{verb} {noun}" for verb in VERBS for noun in NOUNS))
ACTIONS = {"verb-noun": (*STOCK_ACTIONS[:5], *PHRASES), "stock": STOCK_ACTIONS}
ACTION_NAMES = (*ACTIONS["verb-noun"], "do")  # indexed by info["action"]["name"]

# The 23 pairs that mean something in the game, and the stock action that each one stands for.
RULES = {
    **dict.fromkeys(["eat plant", "attack zombie", "attack skeleton", "attack cow", "eat cow", "drink water"], "do"),
    **dict.fromkeys(["chop tree", "chop grass", "mine stone", "mine coal", "mine iron", "mine diamond"], "do"),
    **dict.fromkeys(["place crafting table", "make crafting table"], "place_table"),
    **{f"place {noun}": f"place_{noun}" for noun in ("stone", "furnace", "plant")},
    **{f"make {tool}": f"make_{tool.replace(' ', '_')}" for tool in TOOLS},
}
SAME_ACTION = {"make crafting table": "place crafting table", "eat cow": "attack cow"}
HAS_RULE = np.array([" " not in name or name in RULES for name in ACTION_NAMES])
# The pair that a stock action amounts to; for `do`, by the thing faced.
PAIR_OF_STOCK = {stock: pair for pair, stock in reversed(RULES.items()) if stock != "do"}
PAIR_OF_DO = {pair.split()[1]: pair for pair, stock in RULES.items() if stock == "do"}


def get_display_name(name: str) -> str:
    return {"table": "crafting table", "sapling": "plant"}.get(name, name.split("-")[0].replace("_", " "))


CODE_NAMES = [get_display_name(name) if name and not name.startswith("player") else "" for name in CODES]
THINGS = tuple(sorted(set(CODE_NAMES) - {""}))
TARGETS = (*THINGS, "")  # nothing is faced at the map's edge
TARGET_OF_CODE = np.array([TARGETS.index(name) for name in CODE_NAMES])
FEELINGS = ("hurt", "hungry", "thirsty", "sleepy")  # health, food, drink or energy is below 9
ITEMS = tuple(map(get_display_name, INVENTORY[STAT_COUNT:]))
SUBJECTS: dict[str, Sequence[str]] = {"visible": THINGS, "target": THINGS, "carried": ITEMS, "feelings": FEELINGS}


def resolve_action(action: str, target: str) -> tuple[int, int, bool]:
    """An action's index in STOCK_ACTIONS and in ACTION_NAMES while facing `target`, and whether it names `target`."""
    name = PAIR_OF_DO.get(target, action) if action == "do" else PAIR_OF_STOCK.get(action, action)
    aimed = target != "" and name.partition(" ")[2] == target
    stock_action = RULES.get(action, "noop") if " " in action else action
    if stock_action == "do" and action != "do" and not aimed:
        stock_action = "noop"
    return STOCK_ACTIONS.index(stock_action), ACTION_NAMES.index(name), aimed
