"""A scripted robot that knows the map and the correct places, and tidies through the six actions.

It shows which episodes of the simulator can be finished at all.

    python tools/housekeep_solver.py --data-dir housekeep
"""

import collections
import dataclasses
import math
import sys
from collections.abc import Iterable

import numpy as np
import tyro

from ellm_envs.housekeep.env import HousekeepEnv
from ellm_envs.housekeep.physics import (
    DOWN,
    FORWARD,
    GRAB,
    LEFT,
    MAX_TILTS,
    NONE,
    REACH,
    RIGHT,
    STRIDE,
    TILT,
    TURN,
    UP,
    cast_rays,
    walk,
)
from ellm_envs.jit import kernel


@dataclasses.dataclass
class Args:
    """Report the share of episodes that the scripted robot finishes."""

    scenes: tuple[str, ...] = ("Benevolence_1_int", "Benevolence_2_int", "Ihlen_0_int", "Merom_1_int", "Pomaria_2_int")
    episode: int = 120
    """the first episode of each scene"""
    episodes: int = 20
    """episodes of each scene"""
    random_plays: int = 0
    """also play each episode this many times at random, and report the mean success rate"""
    data_dir: str | None = None
    """a directory with Housekeep's files (default: download them)"""


@kernel
def find_tilt(
    clearance: np.ndarray, corner: np.ndarray, boxes: np.ndarray, is_target: np.ndarray, x: float, z: float, yaw: float
) -> int:
    """A tilt at which the centre ray reaches a target box, or one past the limit."""
    hits, distances = np.empty((1, 1), np.int64), np.empty((1, 1))
    for tilt in range(-MAX_TILTS, MAX_TILTS + 1):
        cast_rays(clearance, corner, boxes, x, z, yaw, tilt * TILT, np.zeros(1), hits, distances)
        if hits[0, 0] >= 0 and is_target[hits[0, 0]] and distances[0, 0] <= REACH:
            return tilt
    return MAX_TILTS + 1


def plan_route(env: HousekeepEnv, targets: Iterable[int]) -> list[int]:
    """The actions that end in a grab at one of the target boxes, by breadth-first search; none if there is no way."""
    robot, plan = env.batch.robots[0], env.batch.plan
    boxes = env.batch.boxes[0, : robot["box_count"]]
    is_target = np.isin(np.arange(len(boxes)), list(targets))
    queue, seen = collections.deque([(robot["x"], robot["z"], robot["yaw"], list[int]())]), set()
    while queue and is_target.any():
        x, z, yaw, actions = queue.popleft()
        if (key := (x // 0.15, z // 0.15, round((yaw - robot["yaw"]) / TURN) % round(math.tau / TURN))) in seen:
            continue
        seen.add(key)
        if (tilt := find_tilt(plan.clearance, plan.corner, boxes, is_target, x, z, yaw)) <= MAX_TILTS:
            return actions + [UP] * (tilt - robot["tilt"]) + [DOWN] * (robot["tilt"] - tilt) + [GRAB]
        next_x, next_z = walk(plan.border, x, z, yaw, STRIDE)
        queue.append((next_x, next_z, yaw, [*actions, FORWARD]))
        queue += [(x, z, yaw + TURN, [*actions, LEFT]), (x, z, yaw - TURN, [*actions, RIGHT])]
    return []


def solve(env: HousekeepEnv) -> tuple[float, int]:
    """Play one episode: the nearest misplaced object goes to its nearest correct place. Return success and steps."""
    info, steps, batch = env.reset()[1], 0, env.batch
    robot, home = batch.robots[0], batch.homes[batch.robots[0]["home"]]
    while True:
        if robot["held"] == NONE:
            object_boxes = range(robot["furniture_count"], robot["box_count"])
            targets = [box for box in object_boxes if not batch.is_correctly_placed(0, box)]
        else:
            correct = home.correct[info["carried"][0]]
            targets = [box for box, place in enumerate(home.places) if place in correct]
            targets = [box for box in targets if len(batch.get_free_spots(0, box))]
        if not (actions := plan_route(env, targets)):
            return info["truth"]["success_rate"], steps
        for action in actions:
            *_, truncated, info = env.step(action)
            steps += 1
            if truncated:
                return info["truth"]["success_rate"], steps


def play_at_random(env: HousekeepEnv, rng: np.random.Generator) -> float:
    env.reset()
    while True:
        *_, terminated, truncated, info = env.step(int(rng.integers(GRAB + 1)))
        if terminated or truncated:
            return info["truth"]["success_rate"]


def main(args: Args) -> None:
    print("| Scene | Finished | Mean steps when finished | Success of random play |\n|---|---|---|---|")
    for scene in args.scenes:
        try:
            env = HousekeepEnv(scene, args.episode, args.data_dir, episodes=args.episodes)
        except ValueError as error:
            sys.exit(f"error: {error}")
        finished, chance, rng = [], [], np.random.default_rng(0)
        for index in range(args.episodes):
            env.batch.home_indices = [index]
            success, steps = solve(env)
            finished += [steps] * (success == 1)
            chance += [play_at_random(env, rng) for _ in range(args.random_plays)]
        steps_cell, chance_cell = (
            f"{np.mean(finished):.0f}" if finished else "",
            f"{np.mean(chance):.3f}" if chance else "",
        )
        print(f"| {scene} | {len(finished)} of {args.episodes} | {steps_cell} | {chance_cell} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Args))
