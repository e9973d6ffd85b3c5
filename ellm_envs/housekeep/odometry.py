"""The geometry of Housekeep's poses, (x, z, yaw, pitch), and of points, (x, z, height above the camera)."""

import numpy as np

from ellm_envs.housekeep.physics import MAX_TILTS, REACH, STRIDE, TILT, TURN

POSE_FREQUENCIES = 2 * np.pi / np.array([2, 4, 8, 16, 32])  # of wavelengths in metres
POSE_SIZE = 4 * len(POSE_FREQUENCIES) + 4
TARGET_SIZE = 12  # the features of `encode_target`
CELL_METRES, GRID_SIDE = 0.5, 64


def encode_pose(poses: np.ndarray) -> np.ndarray:
    """Fourier features of x, z and yaw, from which an MLP can tell doorways apart. Shape (len(poses), POSE_SIZE)."""
    phases = np.hstack([(poses[:, :2, None] * POSE_FREQUENCIES).reshape(len(poses), -1), poses[:, 2:3] * [1, 2]])
    return np.hstack([np.sin(phases), np.cos(phases)])


def locate_cells(poses: np.ndarray, distances: np.ndarray | float = 0, turns: np.ndarray | float = 0) -> np.ndarray:
    """The grid cells at `distances` from each pose, after `turns`. The grid wraps around. Shape (2, poses, offsets)."""
    x, z, yaw, _ = np.hsplit(poses, 4)
    points = np.array([x - distances * np.sin(yaw + turns), z - distances * np.cos(yaw + turns)])
    return np.floor(points / CELL_METRES).astype(int) % GRID_SIDE


def compute_offsets(poses: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distance from each pose to its point, and the angles by which the robot must turn and tilt to face it."""
    dx, dz = (points[:, :2] - poses[:, :2]).T
    distances = np.hypot(dx, dz)
    turns = (np.arctan2(-dx, -dz) - poses[:, 2] + np.pi) % (2 * np.pi) - np.pi
    return distances, turns, np.arctan2(points[:, 2], distances).clip(-MAX_TILTS * TILT, MAX_TILTS * TILT) - poses[:, 3]


def estimate_steps(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The steps to within a metre of each point if there were no walls, with turns and tilts at half weight."""
    distances, turns, tilts = compute_offsets(poses, points)
    rotation_steps = abs(turns) / TURN + abs(tilts) / TILT
    return distances.clip(1) / STRIDE + rotation_steps / 2


def encode_target(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The distance and the two angles to each point, at several scales. Shape (num_envs, TARGET_SIZE)."""
    distances, turns, tilts = compute_offsets(poses, points)
    features = [
        np.ones_like(distances),
        np.log1p(distances),
        1 / (0.5 + distances),
        distances < REACH,
        np.sin(turns),
        np.cos(turns),
        np.tanh(3 * turns),
        np.tanh(10 * turns),
        abs(turns) < TURN / 2,
        np.tanh(3 * tilts),
        np.tanh(10 * tilts),
        abs(tilts) < TILT / 2,
    ]
    return np.transpose(features)
