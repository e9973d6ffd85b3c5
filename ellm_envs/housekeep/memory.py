"""The facts that a robot has gathered in its episode, from its camera and its odometry. There is no map in them."""

from typing import Any

import numpy as np

from ellm_envs.housekeep.odometry import GRID_SIDE, compute_offsets, locate_cells
from ellm_envs.vector import Info
from ellm_utils.state import EpisodeState


class EpisodeMemory(EpisodeState):
    """Each array has a row for each environment. The things are the places, and then the objects."""

    def __init__(self, envs: Any, remembers_objects: bool) -> None:
        """Without `remembers_objects`, `lies_on` holds only the objects in view."""
        self.envs = envs
        self.remembers_objects = remembers_objects
        shape = envs.num_envs, len(envs.places) + len(envs.objects)
        self.was_seen = np.zeros(shape, bool)  # each thing
        self.positions = np.zeros((*shape, 3), np.float32)  # of each thing that was seen
        self.lies_on = np.full((envs.num_envs, len(envs.objects)), -1)  # the place where each object was last seen
        self.visit_counts = np.zeros((envs.num_envs, GRID_SIDE, GRID_SIDE), np.uint8)  # the steps in each floor cell

    def update(self, info: Info) -> None:
        is_first_step = info["step"] == 0
        self.was_seen[is_first_step] = False
        self.lies_on[is_first_step] = -1
        self.visit_counts[is_first_step] = 0

        cells = self.envs.all_indices[:, None], *locate_cells(info["pose"])
        self.visit_counts[cells] = self.visit_counts[cells].clip(max=254) + 1
        is_remembered = self.remembers_objects & (info["lies_on"] < 0) & ~info["carried"]
        self.lies_on = np.where(is_remembered, self.lies_on, info["lies_on"])

        # An object is remembered where it was last seen, and furniture by its point nearest to the robot.
        rows, columns = visible = info["visible"].nonzero()
        poses, points = info["pose"][rows], info["positions"][visible]
        is_nearer = compute_offsets(poses, points)[0] < compute_offsets(poses, self.positions[visible])[0]
        is_stored = is_nearer | ~self.was_seen[visible] | (columns >= len(self.envs.places))
        self.positions[rows[is_stored], columns[is_stored]] = points[is_stored]
        self.was_seen |= info["visible"]

    def get_seen_places(self) -> np.ndarray:
        return self.was_seen[:, : len(self.envs.places)]

    def count_visits(self, poses: np.ndarray, *offsets: np.ndarray) -> np.ndarray:
        """The steps in each robot's own cell, or in those at these distances and angles. Shape (num_envs, cells)."""
        return self.visit_counts[self.envs.all_indices[:, None], *locate_cells(poses, *offsets)]

    def find_objects_on(self, places: np.ndarray) -> np.ndarray:
        """Which objects were seen on one of their `places`, a mask of shape (num_envs, objects, places)."""
        return np.take_along_axis(places, self.lies_on[..., None], axis=2)[..., 0] & (self.lies_on >= 0)
