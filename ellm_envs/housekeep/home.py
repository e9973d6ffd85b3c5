"""A home to tidy, and the TOML files in which people describe their own.

Lengths are in metres. The floor plan lies in (x, z), and y is up.
"""

import dataclasses
import functools
import math
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

BUILT_IN = Path(__file__).with_name("model_labelled_home.toml")
CELL = 0.05  # side of a cell of the wall grid
RADIUS, EYE, CLIMB = 0.18, 1.5, 0.1  # the robot's radius, its camera's height, and the step that it can take
ROBOT = np.hypot(*np.indices((9, 9)) - 4) * CELL <= RADIUS + CELL / 2  # its outline on the grid
SHELL = ("wall", "floor", "ceiling")
ROOMS = (
    *("bathroom", "bedroom", "childs room", "closet", "corridor", "dining room", "exercise room", "garage"),
    *("home office", "kitchen", "living room", "lobby", "pantry room", "playroom", "staircase", "storage room"),
    *("television room", "utility room"),
)
MAX_EXTENT, MAX_ENTRIES, MAX_BYTES = 50, 100, 100_000


@dataclasses.dataclass(frozen=True)
class Plan:
    """Where the robot can walk, and where it cannot see."""

    border: np.ndarray  # (x, z, x, z) of each edge of the floor that the robot's centre may reach
    walls: np.ndarray  # True for each cell of wall, by x and z
    corner: np.ndarray  # (x, z) of the grid's first cell

    @functools.cached_property
    def clearance(self) -> np.ndarray:
        """For each cell, the half cells that a ray can advance without passing through a wall; 0 in a wall."""
        distances = ndimage.distance_transform_edt(np.pad(~self.walls, 1))[1:-1, 1:-1]
        return np.where(self.walls, 0, np.clip(2 * distances - 3, 1, 255)).astype(np.uint8)


@dataclasses.dataclass(frozen=True)
class Home:
    """One episode: furniture, misplaced objects and a start."""

    plan: Plan
    start: tuple[float, float, float]  # x, z, yaw
    places: tuple[str, ...]  # each piece of furniture's name, such as "kitchen counter"; names may repeat
    boxes: np.ndarray  # its lowest and highest corner: (x, y, z, x, y, z)
    objects: dict[str, tuple[int, float, float]]  # the furniture that each object starts on, and its x and z
    correct: dict[str, frozenset[str]]  # the places where each object belongs


def normalize_name(name: str) -> str:
    return " ".join(name.replace("_", " ").lower().split())


def split_place(place: str) -> tuple[str, str]:
    """A place's room, or "" if its name starts with none of ROOMS; and its kind of furniture."""
    room = next((room for room in ROOMS if place.startswith(f"{room} ")), "")
    return room, place.removeprefix(room).lstrip()


def build_grid(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corner of a grid that covers the points with a margin, and (x, z) of each cell's centre."""
    corner = points.min(axis=0) - 0.5
    shape = np.ceil((points.max(axis=0) + 0.5 - corner) / CELL).astype(int)
    return corner, np.indices(tuple(shape)).transpose(1, 2, 0) * CELL + corner + CELL / 2


def rasterize_rectangles(centres: np.ndarray, rectangles: Any) -> np.ndarray:
    """The cells inside any of the (x, z, x, z) rectangles."""
    x, z, cells = centres[:, 0, 0], centres[0, :, 1], np.zeros(centres.shape[:2], bool)
    for x0, z0, x1, z1 in rectangles:
        cells[slice(*x.searchsorted([x0, x1])), slice(*z.searchsorted([z0, z1]))] = True
    return cells


def find_boundary_edges(cells: np.ndarray, corner: np.ndarray) -> np.ndarray:
    """The edges between marked cells and the others."""
    along_z, along_x = np.argwhere(cells[1:] != cells[:-1]), np.argwhere(cells[:, 1:] != cells[:, :-1])
    edges = np.vstack([np.hstack([along_z + (1, 0), along_z + 1]), np.hstack([along_x + (0, 1), along_x + 1])])
    return edges * CELL + np.tile(corner, 2)


def read_fields(table: Any, where: str, **kinds: Any) -> list[Any]:
    """A table's values in the order of `kinds`: a name (str), a list (list), or this many numbers."""
    table = {normalize_name(key): value for key, value in table.items()} if isinstance(table, dict) else {}
    if set(table) != set(kinds):
        raise ValueError(f"{where} must have the keys {', '.join(kinds)}, and has {', '.join(table) or 'none'}")
    for key, kind in kinds.items():
        value = table[key]
        if kind is str:
            is_valid = isinstance(value, str) and 0 < len(normalize_name(value)) <= 60
            expected = "a name of 1 to 60 letters"
        elif kind is list:
            is_valid = isinstance(value, list) and 0 < len(value) <= MAX_ENTRIES
            expected = f"a list of 1 to {MAX_ENTRIES} entries"
        else:
            is_valid = isinstance(value, list) and len(value) == kind
            is_valid = is_valid and all(type(number) in (int, float) and abs(number) <= MAX_EXTENT for number in value)
            expected = f"{kind} numbers within {MAX_EXTENT} of 0"
        if not is_valid:
            raise ValueError(f"{key} of {where} must be {expected}, not {value!r}")
    return [normalize_name(table[key]) if kind is str else table[key] for key, kind in kinds.items()]


def read_home(path: Path) -> Home:
    """The home in a TOML file, whose format docs/environments.md gives."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    start, *lists = read_fields(
        tomllib.loads("\n".join(text.splitlines())), "the file", start=2, floors=list, furniture=list, objects=list
    )
    floors = [read_fields(entry, f"floor {i}", x=2, z=2) for i, entry in enumerate(lists[0], 1)]
    furniture = [read_fields(entry, f"furniture {i}", name=str, x=2, y=2, z=2) for i, entry in enumerate(lists[1], 1)]
    rectangles = np.sort(floors).swapaxes(1, 2).reshape(-1, 4).astype(float)
    boxes = np.sort([spans for _, *spans in furniture]).swapaxes(1, 2).reshape(-1, 6).astype(float)
    places, footprints = tuple(name for name, *_ in furniture), boxes[:, [0, 2, 3, 5]]

    corner, centres = build_grid(np.vstack([rectangles.reshape(-1, 2), start]))
    indoors = rasterize_rectangles(centres, rectangles)
    for name, footprint in zip(places, footprints, strict=True):
        if not (rasterize_rectangles(centres, [footprint + (-CELL, -CELL, CELL, CELL)]) & indoors).any():
            raise ValueError(f"the {name} is not on or above any floor")
    obstacles = rasterize_rectangles(centres, footprints[(boxes[:, 1] < EYE) & (boxes[:, 4] > CLIMB)])
    islands = ndimage.label(ndimage.binary_erosion(indoors & ~obstacles, ROBOT))[0]
    if not (island := islands[tuple(((start - corner) // CELL).astype(int))]):
        raise ValueError(f"the start must be on a floor, over {RADIUS} m from walls and furniture")

    objects: dict[str, tuple[int, float, float]] = {}
    correct = {}
    for i, entry in enumerate(lists[2], 1):
        name, on, belongs = read_fields(entry, f"object {i}", name=str, on=str, belongs=list)
        correct[name] = frozenset(normalize_name(str(place)) for place in belongs)
        if unknown := {on, *correct[name]} - set(places):
            raise ValueError(f"the {name} names the {min(unknown)}, and no furniture has that name")
        if name in objects or name in places:
            raise ValueError(f"two things are named {name}")
        if on in correct[name]:
            raise ValueError(f"the {name} starts where it belongs; list misplaced objects only")
        x, z = footprints[places.index(on)].reshape(2, 2).mean(axis=0)
        objects[name] = places.index(on), x, z
    if taken := {*objects, *places} & set(SHELL):
        raise ValueError(f"the name {min(taken)} is the simulator's")
    return Home(
        Plan(find_boundary_edges(islands == island, corner), ~indoors, corner),
        (start[0], start[1], math.pi),
        places,
        boxes,
        objects,
        correct,
    )
