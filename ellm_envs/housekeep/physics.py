"""Walking on the floor and casting rays, compiled. Facing `yaw` means facing (-sin yaw, -cos yaw) in (x, z)."""

import functools
import math

import numpy as np

from ellm_envs.housekeep.home import CELL, EYE, MAX_EXTENT
from ellm_envs.jit import kernel

WALL, FLOOR, CEILING = -3, -2, -1  # what a ray hits, other than a box
CEILING_HEIGHT = 3.0
PROBE_DISTANCES = np.cumsum([0] + [CELL / 2] * 8 * int(MAX_EXTENT / CELL))  # where a ray looks for a wall
ACTIONS = ("forward", "turn left", "turn right", "look up", "look down", "grab or release")
FORWARD, LEFT, RIGHT, UP, DOWN, GRAB = range(len(ACTIONS))
STRIDE, TURN, TILT, MAX_TILTS, REACH = 0.25, math.radians(20), math.radians(10), 3, 3.0
NONE = -1
VIEW_SIDE = 9
VIEW_SIZE = VIEW_SIDE**2
SYMBOLIC_SIZE = 2 * VIEW_SIZE + 2 + len(ACTIONS)  # codes, depths, the tilt, whether something is held, the last action

ROBOT = np.dtype(
    [
        *[(name, "f8") for name in ("x", "z", "yaw", "aim_distance", "success_rate")],
        *[(name, "i8") for name in ("home", "furniture_count", "box_count", "step", "tilt", "action")],
        *[(name, "i8") for name in ("aim", "held", "moved_object", "moved_to")],  # boxes, or NONE
        *[(name, "?") for name in ("can_grab", "is_first_carry")],
    ],
    align=True,
)
FACTS = np.dtype(  # a code of 0 stands for nothing
    [
        ("symbolic_obs", "u1", (SYMBOLIC_SIZE,)),
        ("state_key", "u1", (2 * VIEW_SIZE + 1,)),
        ("visible", "u1", (256,)),  # by code
        ("support_codes", "u1", (256,)),  # by an object's code, the code of its place
        ("positions", "f4", (256, 3)),  # by code, (x, z, height above the camera) of its nearest hit, or 0
        ("pose", "f4", (4,)),  # x, z, yaw, pitch
        *[(name, "i8") for name in ("target_code", "held_code", "moved_code", "destination_code")],
        *[(name, "i8") for name in ("home", "step", "action")],
        ("success_rate", "f8"),
    ],
    align=True,
)


@functools.cache
def get_view_angles(size: int) -> np.ndarray:
    """The directions of a view's rows and columns, which span 90 degrees."""
    return np.radians(45 - 90 * (np.arange(size) + 0.5) / size)


@kernel
def is_inside(border: np.ndarray, x: float, z: float) -> bool:
    """A point is inside if a line from it crosses the border an odd number of times."""
    odd = False
    for i in range(len(border)):
        x0, z0, x1, z1 = border[i, 0], border[i, 1], border[i, 2], border[i, 3]
        if (z0 > z) != (z1 > z) and x < x0 + (z - z0) / (z1 - z0) * (x1 - x0):
            odd = not odd
    return odd


@kernel
def walk(border: np.ndarray, x: float, z: float, yaw: float, distance: float) -> tuple[float, float]:
    """Step forward. A step that leaves the floor ends at its nearest point, so the robot slides along things."""
    for _ in range(3):  # in strides too short to cross an obstacle, which is at least as thick as the robot
        aim_x, aim_z = x - math.sin(yaw) * distance / 3, z - math.cos(yaw) * distance / 3
        x, z, nearest = aim_x, aim_z, math.inf
        if not is_inside(border, x, z):
            for i in range(len(border)):
                x0, z0, dx, dz = border[i, 0], border[i, 1], border[i, 2] - border[i, 0], border[i, 3] - border[i, 1]
                along = min(1.0, max(0.0, ((aim_x - x0) * dx + (aim_z - z0) * dz) / (dx * dx + dz * dz + 1e-12)))
                gap = (x0 + along * dx - aim_x) ** 2 + (z0 + along * dz - aim_z) ** 2
                if gap < nearest:
                    x, z, nearest = x0 + along * dx, z0 + along * dz, gap
    return x, z


@kernel
def cast_rays(
    clearance: np.ndarray,
    corner: np.ndarray,
    boxes: np.ndarray,
    x: float,
    z: float,
    yaw: float,
    pitch: float,
    angles: np.ndarray,
    hits: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Fill in each ray's first hit and its distance. Row r and column c look `angles[r]` up and `angles[c]` left."""
    slopes = np.tan(pitch + angles)
    for column, angle in enumerate(angles):
        # A column's rays share one line on the plan; lengths are along that line until the end.
        dx, dz = -math.sin(yaw + angle), -math.cos(yaw + angle)
        probe_index = 0
        while True:
            wall = PROBE_DISTANCES[probe_index]
            i, j = int((x + wall * dx - corner[0]) / CELL), int((z + wall * dz - corner[1]) / CELL)
            if not (0 <= i < clearance.shape[0] and 0 <= j < clearance.shape[1]) or clearance[i, j] == 0:
                break
            probe_index += clearance[i, j]
        for row, slope in enumerate(slopes):
            level = EYE / -slope if slope < 0 else (CEILING_HEIGHT - EYE) / abs(slope)
            hits[row, column] = WALL if wall < level else FLOOR if slope < 0 else CEILING
            distances[row, column] = min(wall + CELL, level)  # so that a picture flat on a wall is in front of it
        for box in range(len(boxes)):
            low_x, high_x, low_z, high_z = boxes[box, 0], boxes[box, 3], boxes[box, 2], boxes[box, 5]
            offset = (low_x + high_x - 2 * x) * dz - (low_z + high_z - 2 * z) * dx
            if abs(offset) > (high_x - low_x) * abs(dz) + (high_z - low_z) * abs(dx) + 1e-6:
                continue  # the line passes beside the footprint
            ax, bx = (low_x - x) / dx, (high_x - x) / dx
            az, bz = (low_z - z) / dz, (high_z - z) / dz
            near, far = max(min(ax, bx), min(az, bz)), min(max(ax, bx), max(az, bz))
            if near < far and far > 0 and near < wall + CELL:
                for row, slope in enumerate(slopes):
                    ay, by = (boxes[box, 1] - EYE) / slope, (boxes[box, 4] - EYE) / slope
                    entry = max(near, min(ay, by))
                    if 0 < entry < min(far, max(ay, by), distances[row, column]):
                        hits[row, column], distances[row, column] = box, entry
    for row, slope in enumerate(slopes):
        secant = np.sqrt(1 + slope**2)
        for column in range(len(angles)):
            distances[row, column] *= secant


@kernel
def move_robots(robots: np.ndarray, indices: np.ndarray, actions: np.ndarray, border: np.ndarray) -> None:
    """Apply the moves, and set `can_grab` where a grab meets an object, or a release meets furniture."""
    for index in indices:
        robot, action = robots[index], actions[index]
        robot.step += 1
        robot.action = action
        robot.moved_object = robot.moved_to = NONE
        if action == FORWARD:
            robot.x, robot.z = walk(border, robot.x, robot.z, robot.yaw, STRIDE)
        elif action in (LEFT, RIGHT):
            robot.yaw += TURN if action == LEFT else -TURN
        elif action in (UP, DOWN):
            robot.tilt = min(MAX_TILTS, max(-MAX_TILTS, robot.tilt + (1 if action == UP else -1)))
        faces_object = robot.aim >= robot.furniture_count
        robot.can_grab = action == GRAB and robot.aim >= 0 and faces_object == (robot.held == NONE)


@kernel
def observe_robots(
    robots: np.ndarray,
    boxes: np.ndarray,
    supports: np.ndarray,
    indices: np.ndarray,
    hit_codes: np.ndarray,
    clearance: np.ndarray,
    corner: np.ndarray,
    angles: np.ndarray,
    all_facts: np.ndarray,
) -> None:
    """Cast each robot's view, fill in its facts, and record what its centre ray reaches."""
    hits, distances = np.empty((VIEW_SIDE, VIEW_SIDE), np.int64), np.empty((VIEW_SIDE, VIEW_SIDE))
    nearest_distances = np.empty(256)  # by code
    for index in indices:
        robot, facts = robots[index], all_facts[index]
        codes, own_boxes = hit_codes[robot.home], boxes[index, : robot.box_count]
        cast_rays(clearance, corner, own_boxes, robot.x, robot.z, robot.yaw, robot.tilt * TILT, angles, hits, distances)
        centre = VIEW_SIDE // 2
        robot.aim_distance = distances[centre, centre]
        robot.aim = hits[centre, centre] if robot.aim_distance <= REACH else NONE

        facts.visible.fill(False)
        facts.symbolic_obs.fill(0)
        facts.positions.fill(0)
        for row in range(VIEW_SIDE):
            for column in range(VIEW_SIDE):
                ray, code = row * VIEW_SIDE + column, codes[hits[row, column]]
                depth = int(min(distances[row, column] / STRIDE, 255))
                if not facts.visible[code] or distances[row, column] < nearest_distances[code]:
                    distance = nearest_distances[code] = distances[row, column]
                    yaw, pitch = robot.yaw + angles[column], robot.tilt * TILT + angles[row]
                    facts.positions[code, 0] = robot.x - distance * math.cos(pitch) * math.sin(yaw)
                    facts.positions[code, 1] = robot.z - distance * math.cos(pitch) * math.cos(yaw)
                    facts.positions[code, 2] = distance * math.sin(pitch)
                facts.visible[code] = True
                facts.symbolic_obs[ray] = facts.state_key[ray] = code
                facts.symbolic_obs[VIEW_SIZE + ray] = facts.state_key[VIEW_SIZE + ray] = depth
        facts.symbolic_obs[2 * VIEW_SIZE] = robot.tilt + MAX_TILTS
        facts.symbolic_obs[2 * VIEW_SIZE + 1] = robot.held != NONE
        if robot.action != NONE:
            facts.symbolic_obs[2 * VIEW_SIZE + 2 + robot.action] = 1

        facts.support_codes.fill(0)
        for box in range(robot.furniture_count, robot.box_count):
            if supports[index, box] != NONE:
                facts.support_codes[codes[box]] = codes[supports[index, box]]
        facts.target_code = codes[robot.aim] if robot.aim >= 0 else 0
        facts.held_code = codes[robot.held] if robot.held >= 0 else 0
        facts.moved_code = codes[robot.moved_object] if robot.moved_object >= 0 else 0
        facts.destination_code = codes[robot.moved_to] if robot.moved_to >= 0 else 0
        facts.pose[0], facts.pose[1], facts.pose[2], facts.pose[3] = robot.x, robot.z, robot.yaw, robot.tilt * TILT
        facts.state_key[-1] = facts.held_code
        facts.home, facts.step, facts.action, facts.success_rate = (
            robot.home,
            robot.step,
            robot.action,
            robot.success_rate,
        )
