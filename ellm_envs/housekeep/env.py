"""`EllmHousekeep-v0`: a robot tidies a home in first person, with the six actions of the ELLM paper."""

import functools
import hashlib
import itertools
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ellm_envs.housekeep import render
from ellm_envs.housekeep.data import read_scene, wrap_read_errors
from ellm_envs.housekeep.home import BUILT_IN, SHELL, Home, read_home
from ellm_envs.housekeep.physics import (
    ACTIONS,
    FACTS,
    GRAB,
    NONE,
    ROBOT,
    SYMBOLIC_SIZE,
    TILT,
    TURN,
    VIEW_SIDE,
    cast_rays,
    get_view_angles,
    move_robots,
    observe_robots,
)
from ellm_envs.vector import BatchedSimulator, Info, SingleSimulator, check_choice, get_make_step_limit

MAX_EPISODE_STEPS = 1000
FRAME_SIZE, VIDEO_SIZE = 64, 288
OBJECT_SIZE, SPOT_SIZE = 0.3, 0.15  # every object is a cube with the first side, and occupies a square with the second
MAX_CODES = 255  # a code is a byte, and the last value is left free for agents
HELD_OUT = 0.2  # share of several episodes that is kept for evaluation
SUCCESS_REWARD, MISTAKE_REWARD, FAILURE_REWARD = 2.5, -0.25, -0.2


@functools.lru_cache(8)
def load_homes(scene: str | None, episodes: range, data_dir: str | None, mtime_ns: int) -> tuple[list[Home], str]:
    """The episodes, and a digest of the files that they came from. `mtime_ns` only invalidates the cache."""
    if scene and not scene.lower().endswith(".toml"):
        homes, files = read_scene(scene, episodes, data_dir)
    elif episodes != range(1) or data_dir:
        source = scene or "the built-in model-labelled home"
        raise ValueError(f"{source} is one episode and needs no data; name a scene for more")
    else:
        files = [Path(scene or BUILT_IN).expanduser()]
        with wrap_read_errors(files[0]):
            homes = [read_home(files[0])]
    return homes, hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def get_object_box(furniture_boxes: np.ndarray, furniture: int, x: float, z: float) -> tuple[float, ...]:
    """The box of an object on top of the piece; or, where other furniture would bury it, on top of that."""
    half, y = OBJECT_SIZE / 2, furniture_boxes[furniture, 4]
    covers_point = ((furniture_boxes[:, [0, 2]] < (x, z)) & ((x, z) < furniture_boxes[:, [3, 5]])).all(axis=1)
    for _, bottom, _, _, top, _ in sorted(furniture_boxes[covers_point].tolist(), key=lambda box: box[1]):
        y = top if bottom < y + half < top else y
    return x - half, y, z - half, x + half, y + OBJECT_SIZE, z + half


class HousekeepVectorEnv(BatchedSimulator):
    """Housekeep's episodes in a simple simulator of boxes. A home's boxes are its furniture, then its objects."""

    state_names, facts_dtype = ("robots", "boxes", "supports", "was_picked"), FACTS
    view_shape, code_count, background = (VIEW_SIDE, VIEW_SIDE), MAX_CODES + 1, SHELL.index("wall")
    moves = range(GRAB)  # the actions that only move

    def __init__(
        self,
        num_envs: int = 1,
        scene: str | None = None,
        episode: int = 0,
        data_dir: str | None = None,
        obs: str = "symbolic",
        episodes: int = 1,
        held_out: bool = False,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        threads: int = 1,
        end_on_success: bool = True,
    ) -> None:
        check_choice("obs", obs, ("symbolic", "pixels"))
        if episodes < 1:
            raise ValueError(f"episodes must be 1 or more, not {episodes}")
        self.is_pixels, self.end_on_success = obs == "pixels", end_on_success
        space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3) if self.is_pixels else (SYMBOLIC_SIZE,), np.uint8)
        step_limit = MAX_EPISODE_STEPS if max_episode_steps is None else max_episode_steps
        super().__init__(num_envs, space, ACTIONS, step_limit, threads, render_mode)

        file = Path(scene or BUILT_IN).expanduser()
        mtime_ns = file.stat().st_mtime_ns if file.is_file() else 0
        self.homes, self.fingerprint = load_homes(scene, range(episode, episode + episodes), data_dir, mtime_ns)
        split = episodes - math.ceil(HELD_OUT * episodes)
        self.home_indices = (range(split, episodes) if held_out else range(split)) or range(episodes)  # drawn on reset
        episode_kind = "held-out episodes" if episodes > 1 else "the episode that it trained on"
        self.description = f"in {scene or 'the built-in model-labelled home'}, on {episode_kind}"
        self.plan = self.homes[0].plan
        self.places = tuple(sorted({place for home in self.homes for place in home.places}))
        self.objects = tuple(sorted({name for home in self.homes for name in home.objects}))
        self.names = (*SHELL, *self.places, *self.objects)  # by code
        if len(self.names) > MAX_CODES:
            raise ValueError(f"these episodes name {len(self.names)} things, and the view has codes for {MAX_CODES}")
        things = self.names[len(SHELL) :]
        self.subjects = {"visible": things, "target": things, "carried": self.objects}  # the columns of each mask
        self.first_object_code = len(SHELL) + len(self.places)
        self.colours = render.build_palette(self.places, self.objects)

        # Tables by home. `hit_codes` ends with the shell's codes, which the negative hits of `cast_rays` index.
        box_count = max(len(home.places) + len(home.objects) for home in self.homes)
        self.hit_codes = np.zeros((episodes, box_count + len(SHELL)), np.uint8)
        self.hit_codes[:, box_count:] = range(len(SHELL))
        self.initial_boxes = np.zeros((episodes, box_count, 6))
        self.initial_supports = np.full((episodes, box_count), NONE)
        self.correct = np.zeros((episodes, len(self.objects), len(self.places)), bool)
        for index, home in enumerate(self.homes):
            for box, name in enumerate((*home.places, *home.objects)):
                self.hit_codes[index, box] = self.names.index(name)
            self.initial_boxes[index, : len(home.boxes)] = home.boxes
            for box, (name, position) in enumerate(home.objects.items(), len(home.boxes)):
                self.initial_boxes[index, box] = get_object_box(home.boxes, *position)
                self.initial_supports[index, box] = position[0]
                self.correct[index, self.objects.index(name)] = [place in home.correct[name] for place in self.places]

        self.robots = np.zeros(num_envs, ROBOT)
        self.boxes = np.zeros((num_envs, box_count, 6))
        self.supports = np.full((num_envs, box_count), NONE)  # the furniture's box under each object's box
        self.was_picked = np.zeros((num_envs, box_count), bool)

    def start_episode(self, index: int, seed: int, episode_number: int) -> None:
        """Restore an episode. Nothing is random, but for the choice among several."""
        draws = np.random.default_rng(seed).integers(len(self.home_indices), size=episode_number)
        home_index = self.home_indices[draws[-1]]
        home, robot = self.homes[home_index], self.robots[index]
        self.robots[index] = 0
        robot["home"], robot["furniture_count"] = home_index, len(home.places)
        robot["box_count"] = len(home.places) + len(home.objects)
        robot["x"], robot["z"], robot["yaw"] = home.start
        robot["held"] = robot["action"] = robot["moved_object"] = robot["moved_to"] = NONE
        self.boxes[index] = self.initial_boxes[home_index]
        self.supports[index] = self.initial_supports[home_index]
        self.was_picked[index] = False

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        robots = self.robots
        self.run_threaded(lambda indices: move_robots(robots, indices, actions, self.plan.border), self.all_indices)
        rewards = np.where(actions == GRAB, FAILURE_REWARD, 0.0)
        for index in robots["can_grab"].nonzero()[0].tolist():  # rare, so it stays in Python
            rewards[index] = self.pick_up(index) if robots["held"][index] == NONE else self.release(index)
        return rewards, (robots["success_rate"] == 1) & self.end_on_success, robots["step"]

    def is_correct_support(self, home: int, box: int, support: int) -> bool:
        codes = self.hit_codes[home]
        return support != NONE and self.correct[home, codes[box] - self.first_object_code, codes[support] - len(SHELL)]

    def is_correctly_placed(self, index: int, box: int) -> bool:
        return self.is_correct_support(self.robots["home"][index], box, self.supports[index, box])

    def compute_success_rate(self, robot: np.void, supports: np.ndarray) -> float:
        object_boxes = range(robot["furniture_count"], robot["box_count"])
        correct_count = sum(self.is_correct_support(robot["home"], box, supports[box]) for box in object_boxes)
        return correct_count / len(object_boxes)

    def set_support(self, index: int, box: int, support: int) -> None:
        robot = self.robots[index]
        self.supports[index, box] = support
        robot["moved_object"], robot["moved_to"] = box, support
        robot["success_rate"] = self.compute_success_rate(robot, self.supports[index])

    def pick_up(self, index: int) -> float:
        robot = self.robots[index]
        box = robot["held"] = robot["aim"]
        was_correct = self.is_correctly_placed(index, box)
        robot["is_first_carry"] = not self.was_picked[index, box]
        self.was_picked[index, box] = True
        self.boxes[index, box, [1, 4]] = -1  # under the floor, where no ray goes
        self.set_support(index, box, NONE)
        return MISTAKE_REWARD if was_correct else SUCCESS_REWARD * robot["is_first_carry"]

    def release(self, index: int) -> float:
        robot = self.robots[index]
        box, furniture = robot["held"], robot["aim"]
        spots = self.get_free_spots(index, furniture)
        if not len(spots):
            return FAILURE_REWARD
        along = robot["aim_distance"] * math.cos(robot["tilt"] * TILT)
        hit = robot["x"] - along * math.sin(robot["yaw"]), robot["z"] - along * math.cos(robot["yaw"])
        x, z = spots[np.hypot(*(spots - hit).T).argmin()]
        self.boxes[index, box] = get_object_box(self.homes[robot["home"]].boxes, furniture, x, z)
        robot["held"] = NONE
        self.set_support(index, box, furniture)
        return SUCCESS_REWARD * robot["is_first_carry"] if self.is_correctly_placed(index, box) else MISTAKE_REWARD

    def get_free_spots(self, index: int, furniture: int) -> np.ndarray:
        """The top of a piece has a grid of spots, at least one. These are (x, z) of those that hold no object."""
        low, high = self.boxes[index, furniture].reshape(2, 3)[:, ::2]
        counts = ((high - low) // SPOT_SIZE).clip(min=1).astype(int)
        spots = low + (np.indices(tuple(counts)).reshape(2, -1).T + 0.5) * (high - low) / counts
        occupied = self.boxes[index, self.supports[index] == furniture][:, None, [0, 2]] + OBJECT_SIZE / 2
        return np.delete(spots, np.linalg.norm(spots - occupied, axis=2).argmin(axis=1), axis=0)

    def observe(self, indices: np.ndarray, obs: np.ndarray, facts: np.ndarray) -> None:
        state = self.robots, self.boxes, self.supports
        observe_robots(
            *state, indices, self.hit_codes, self.plan.clearance, self.plan.corner, get_view_angles(VIEW_SIDE), facts
        )
        if self.is_pixels:
            for index in indices:
                obs[index] = self.draw_view(index, FRAME_SIZE)
        else:
            obs[indices] = facts["symbolic_obs"][indices]

    def build_info(self, facts: np.ndarray) -> Info:
        things, objects = slice(len(SHELL), len(self.names)), slice(self.first_object_code, len(self.names))
        codes = np.arange(len(self.names))
        visible = facts["visible"].view(bool)
        lies_on = np.maximum(facts["support_codes"][:, objects].astype(int) - len(SHELL), NONE)
        return {
            "visible": visible[:, things],
            "target": facts["target_code"][:, None] == codes[things],
            "carried": facts["held_code"][:, None] == codes[objects],
            "lies_on": np.where(visible[:, objects], lies_on, NONE),
            "pose": facts["pose"],
            "positions": facts["positions"][:, things],
            "step": facts["step"],
            "state_key": facts["state_key"],
            "action": {
                "name": facts["action"],
                "took_effect": facts["moved_code"] > 0,
                "object": np.maximum(facts["moved_code"] - self.first_object_code, NONE),
                "place": np.maximum(facts["destination_code"] - len(SHELL), NONE),
            },
            "truth": {
                "success_rate": facts["success_rate"],
                "lies_on": lies_on,
                "correct": self.correct[facts["home"]],
            },
        }

    def check_state(self, arrays: dict[str, np.ndarray]) -> None:
        for index in arrays["episode_counts"].nonzero()[0]:
            if not self.is_reachable_state(*(arrays[name][index] for name in self.state_names)):
                raise ValueError(f"the saved state of environment {index} is from another scene or episode")

    def is_reachable_state(
        self, robot: np.void, boxes: np.ndarray, supports: np.ndarray, was_picked: np.ndarray
    ) -> bool:
        """Whether one environment's state agrees with its episode in everything that actions cannot change."""
        home_index = int(robot["home"])
        if home_index not in self.home_indices:
            return False

        home = self.homes[home_index]
        if robot["furniture_count"] != len(home.places) or robot["box_count"] != len(home.places) + len(home.objects):
            return False

        start_x, start_z, start_yaw = home.start
        is_unmoved = ~was_picked  # the furniture too
        success_rate = self.compute_success_rate(robot, supports) if was_picked.any() else 0
        return (
            np.allclose(boxes[is_unmoved], self.initial_boxes[home_index, is_unmoved])
            and np.array_equal(supports[is_unmoved], self.initial_supports[home_index, is_unmoved])
            and robot["success_rate"] == success_rate
            and np.allclose(math.remainder(robot["yaw"] - start_yaw, TURN), 0)
            and (robot["step"] > 0 or np.allclose([robot["x"], robot["z"]], [start_x, start_z]))
        )

    def draw_view(self, index: int, size: int) -> np.ndarray:
        robot = self.robots[index]
        pose = robot["x"], robot["z"], robot["yaw"], robot["tilt"] * TILT
        boxes, codes = self.boxes[index, : robot["box_count"]], self.hit_codes[robot["home"]]
        hits, distances = np.empty((size, size), np.int64), np.empty((size, size))
        cast_rays(self.plan.clearance, self.plan.corner, boxes, *pose, get_view_angles(size), hits, distances)
        frame = np.empty((size, size, 3), np.uint8)
        held_code = 0 if robot["held"] == NONE else int(codes[robot["held"]])
        render.draw_first_person(self.colours, codes[hits], distances, held_code, frame)
        return frame

    def render_frame(self, index: int) -> np.ndarray:
        """The first-person view with a mark at its centre, beside the floor plan."""
        view, robot = self.draw_view(index, VIDEO_SIZE), self.robots[index]
        view[143:145, 138:150] = view[138:150, 143:145] = 0
        shown = (self.boxes[index, : robot["box_count"], 4] >= 0).nonzero()[0]
        colours = self.colours[self.hit_codes[robot["home"], shown]]
        pose = robot["x"], robot["z"], robot["yaw"]
        floor_plan = render.draw_floor_plan(self.plan, self.boxes[index, shown], colours, *pose, VIDEO_SIZE)
        return np.hstack([view, floor_plan])


class HousekeepEnv(SingleSimulator):
    """One Housekeep robot. docs/environments.md describes `info`."""

    def __init__(
        self,
        scene: str | None = None,
        episode: int = 0,
        data_dir: str | None = None,
        obs: str = "symbolic",
        episodes: int = 1,
        held_out: bool = False,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        step_limit = get_make_step_limit() if max_episode_steps is None else max_episode_steps
        super().__init__(
            HousekeepVectorEnv(1, scene, episode, data_dir, obs, episodes, held_out, render_mode, step_limit)
        )
        self.names, self.places, self.objects = self.batch.names, self.batch.places, self.batch.objects

    def name_facts(self, facts: Any) -> Info:
        names = ("",) * len(SHELL) + self.names[len(SHELL) :]  # by code; the shell's codes stand for nothing
        home, support_codes = self.batch.homes[facts["home"]], facts["support_codes"].tolist()
        visible = tuple(filter(None, itertools.compress(names, facts["visible"].tolist())))
        lies_on = {name: names[support_codes[names.index(name)]] for name in home.objects}
        return {
            "visible": visible,
            "target": names[facts["target_code"]],
            "carried": (names[facts["held_code"]],) if facts["held_code"] else (),
            "lies_on": {name: place for name, place in lies_on.items() if name in visible},
            "action": {
                "name": "" if facts["action"] == NONE else ACTIONS[facts["action"]],
                "took_effect": bool(facts["moved_code"]),
                "object": names[facts["moved_code"]],
                "place": names[facts["destination_code"]],
            },
            "truth": {"success_rate": float(facts["success_rate"]), "lies_on": lies_on, "correct": home.correct.copy()},
        }
