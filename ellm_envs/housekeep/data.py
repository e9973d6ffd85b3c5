"""Housekeep's own files (Kant et al., ECCV 2022): fetched from a pinned commit, and read unmodified."""

import contextlib
import gzip
import json
import math
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pooch
import requests
from scipy import ndimage, sparse

from ellm_envs.housekeep.home import CELL, ROBOT, Home, Plan, build_grid, normalize_name, rasterize_rectangles
from ellm_envs.housekeep.physics import is_inside, walk

UPSTREAM = "https://raw.githubusercontent.com/yashkant/housekeep/ff57c791412ef11f1b66cafb242426afaf74f0a3/"
DOWNLOADS = "~/.cache/ellm/housekeep"
SCENES = (
    *("Beechwood_0_int", "Beechwood_1_int", "Benevolence_1_int", "Benevolence_2_int", "Ihlen_0_int", "Ihlen_1_int"),
    *("Merom_0_int", "Merom_1_int", "Pomaria_0_int", "Pomaria_1_int", "Pomaria_2_int", "Rs_int"),
    *("Wainscott_0_int", "Wainscott_1_int"),
)
# By the last two parts of the upstream path. Other files are checked only as they are read.
SHA256 = {
    "amt_data/data.npy": "40d083e88eaf4d2eee644c35525c48c44668626f409dd7e76bf99f64aba8f2ca",
    "amt_data/objects.txt": "281f16acada462a3cd14337c6747909fe8e2806c32ca4847e853e72bdb877d2f",
    "amt_data/room_recep.txt": "0d02c90240a11b949d86ace4a3232d91d8e7fb9737f2c747c9df7fc69ce4bbe4",
    "test/Benevolence_1_int.json.gz": "dd5e0a2487b56b5b1107989cc94b71eb09c5aa1548f2d27075724d641dcdc5f3",
    "test/Ihlen_0_int.json.gz": "87679e804abf0ca7d948f617236951d99ee7a0e69b4255f554aad1d7ddbe36b5",
    "train/Benevolence_2_int.json.gz": "f50a455069314ef5a6757cc29a505ae1423d99c0ce98cd50826d2fb82a100e83",
    "train/Pomaria_2_int.json.gz": "76e9a1564a13a74357ee06db5a9a161e5f0928ff03f08d655fd0f4413512ee74",
    "val/Merom_1_int.json.gz": "abb55094c0d5c20f2e6833344c246aafbf1b2f5075476efe7a733b26b45b664c",
    "scenes/Benevolence_1_int_approx.navmesh": "9964c7b6f271b8222bcfa72d2a9eb8c298e017e9f99f6f95414ee6e7030a61bf",
    "scenes/Benevolence_2_int_approx.navmesh": "1d56cff8e0a99fea05c0f57a3931647e775f7904e9509fc1b9d387745c0121f3",
    "scenes/Ihlen_0_int_approx.navmesh": "150bbe63d8cb744741e84848b30e7563ae8198336f1629f70f8c2e6d7e51ba9e",
    "scenes/Merom_1_int_approx.navmesh": "9dbe8bf964e9b4600d12ff3a5dd67a0d1bd53a1d7f676aa77f71d55fdb75cee5",
    "scenes/Pomaria_2_int_approx.navmesh": "ddfe9d75154ae5d069faeebabfd420e33a47e7252dcf0b46dfdde8d82b67f942",
    "scenes/Rs_int_approx.navmesh": "ababa89d28d0e6ad2c7201de72856d19ba8c2208baec4fa58c64dbdb9da79741",
}
SMALLEST_WALL = 0.2  # square metres; smaller pieces are gaps between furniture
POLYGON = np.dtype(
    [
        ("link", "<u4"),
        ("corners", "<u2", 6),
        ("neighbours", "<u2", 6),
        ("flags", "<u2"),
        ("count", "u1"),
        ("area", "u1"),
    ]
)


def get_expected_hash(path: str) -> str | None:
    return SHA256.get("/".join(path.split("/")[-2:]))


def fetch_file(paths: list[str], data_dir: str | None) -> Path:
    """The one of these upstream paths that exists: in `data_dir`, or else among the downloads."""
    paths = [path for path in paths if get_expected_hash(path)] or paths
    directory = Path(data_dir or DOWNLOADS).expanduser()
    for path in sorted(paths, key=lambda path: not (directory / path).exists()):
        file, digest = directory / path, get_expected_hash(path)
        if data_dir and file.is_file():
            if digest not in (None, pooch.file_hash(str(file))):
                raise ValueError(f"{file} is damaged, or is another file: its SHA-256 is not upstream's")
            return file
        if not data_dir:
            try:
                return Path(pooch.retrieve(UPSTREAM + path, digest, file.name, file.parent))
            except (requests.RequestException, ValueError) as error:
                if getattr(getattr(error, "response", None), "status_code", None) != 404:
                    cause = type(error).__name__ if isinstance(error, requests.ConnectionError) else str(error)[:200]
                    raise ValueError(
                        f"cannot download {UPSTREAM}{path} ({cause}); --data-dir takes a local copy"
                    ) from None
    raise ValueError(f"{data_dir or UPSTREAM} has no {' or '.join(paths)}")


@contextlib.contextmanager
def wrap_read_errors(file: Path) -> Iterator[None]:
    """Whatever is wrong with a file becomes one error that names it."""
    try:
        yield
    except (OSError, EOFError, ValueError, LookupError, TypeError, RecursionError, struct.error, zlib.error) as error:
        raise ValueError(f"cannot read {file}: {'it lacks ' * isinstance(error, KeyError)}{error}") from None


def read_navmesh(data: bytes, start: list[float]) -> np.ndarray:
    """The border of the island that holds the start, from a Recast/Detour navmesh of one tile."""
    if struct.unpack_from("<4s2i", data) != (b"TESM", 1, 1) or struct.unpack_from("<4si", data, 48) != (b"VAND", 7):
        raise ValueError("it is not a navmesh of one tile")
    polygon_count, vertex_count = struct.unpack_from("<2i", data, 72)
    vertices = np.frombuffer(data, "<f4", 3 * vertex_count, 148).reshape(-1, 3).astype(float)
    polygons = np.frombuffer(data, POLYGON, polygon_count, 148 + 12 * vertex_count)
    owner, side = (np.arange(6) < polygons["count"][:, None]).nonzero()
    ends = [vertices[polygons["corners"][owner, corner]] for corner in (side, (side + 1) % polygons["count"][owner])]
    edges, neighbour = np.hstack(ends)[:, [0, 2, 3, 5]], polygons["neighbours"][owner, side].astype(int) - 1
    inner = (neighbour >= 0) & (neighbour < polygon_count)
    links = sparse.coo_array((np.ones(inner.sum()), (owner[inner], neighbour[inner])), shape=(polygon_count,) * 2)
    islands = sparse.csgraph.connected_components(links, directed=False)[1]
    for polygon in range(polygon_count):  # the roof is an island above the start too, so heights must agree
        own = owner == polygon
        gap = math.dist(walk(edges[own], start[0], start[2], 0.0, 0.0), start[::2])  # a start can lie on an edge
        if gap < 0.01 and abs(ends[0][own, 1] - start[1]).min() < 0.5:
            return edges[~inner & (islands[owner] == islands[polygon])]
    raise ValueError("the episode's start is not on it; is it another scene's?")


def build_plan(border: np.ndarray, footprints: np.ndarray) -> Plan:
    """The data has no walls. Here they are whatever is neither floor, nor furniture, nor the gap between the two."""
    corner, centres = build_grid(np.vstack([border, footprints]).reshape(-1, 2))
    floor = np.array([[is_inside(border, x, z) for x, z in row] for row in centres.tolist()])
    nearest = np.array([walk(border, x, z, 0.0, 0.0) for x, z in (footprints[:, :2] + footprints[:, 2:]) / 2])
    stretched = np.hstack([np.minimum(footprints[:, :2], nearest), np.maximum(footprints[:, 2:], nearest)])
    pieces = ndimage.label(~(ndimage.binary_dilation(floor, ROBOT) | rasterize_rectangles(centres, stretched)))[0]
    large = np.bincount(pieces.ravel()) * CELL**2 >= SMALLEST_WALL
    return Plan(border, (pieces > 0) & large[pieces], corner)


def estimate_height_range(category: str, centre: float) -> tuple[float, float]:
    """The data gives only the height of a piece's centre. This guesses its bottom and top."""
    if category in ("counter", "carpet"):
        return centre - 0.03, centre + 0.03
    return (centre - 0.3, centre + 0.3) if centre > 1.15 else (0, max(2 * centre, 0.25))


def get_footprint(packer: dict[str, Any]) -> list[float]:
    (x, z), (width, depth) = packer["bottom_left"], packer["size"]
    return [x, z, x + width, z + depth]


def build_home(episode: dict[str, Any], plan: Plan) -> Home:
    """As in the ELLM paper, objects that start in a correct place are left out."""
    places, boxes = [], []
    for key, category, centre in zip(episode["recs_keys"], episode["recs_cats"], episode["recs_pos"], strict=True):
        room = re.sub(r"^None$|_\d+$", "", key.partition("-")[0])
        places.append(normalize_name(f"{room} {category}"))
        x0, z0, x1, z1 = get_footprint(episode["recs_packers"][key])
        bottom, top = estimate_height_range(category, centre[1])
        boxes.append([x0, bottom, z0, x1, top, z1])
    objects, correct = {}, {}
    columns = np.argmax(episode["start_matrix"], axis=0), np.transpose(episode["end_matrix"])
    for name, (x, _, z), on, belongs in zip(episode["objs_cats"], episode["objs_pos"], *columns, strict=True):
        if not belongs[on]:
            objects[normalize_name(name)] = int(on), x, z
            correct[normalize_name(name)] = frozenset(places[i] for i in belongs.nonzero()[0])
    (x, _, z), (_, qy, _, qw) = episode["start_position"], episode["start_rotation"]
    return Home(plan, (x, z, 2 * math.atan2(qy, qw)), tuple(places), np.array(boxes), objects, correct)


def read_scene(name: str, indices: range, data_dir: str | None) -> tuple[list[Home], list[Path]]:
    """These episodes of a scene, by their positions in its list, and the files that they came from."""
    scene = next((scene for scene in SCENES if scene.lower() == name.lower()), None)
    if not scene:
        raise ValueError(f"there is no scene {name}; give a .toml file or one of {', '.join(SCENES)}")
    listing = fetch_file(
        [f"data/datasets/cos_eor_v11_pruned/{split}/{scene}.json.gz" for split in ("train", "val", "test")], data_dir
    )
    navmesh = fetch_file([f"data/scene_datasets/igibson/scenes/{scene}_approx.navmesh"], data_dir)
    with wrap_read_errors(listing):
        episodes = json.loads(gzip.decompress(listing.read_bytes()))["episodes"]
        if (found := Path(episodes[0]["scene_id"]).stem) != scene:
            raise ValueError(f"it holds episodes of {found}")
        footprints = {
            key: get_footprint(packer) for episode in episodes for key, packer in episode["recs_packers"].items()
        }
        start = episodes[0]["start_position"]
    if indices.start < 0 or indices.stop > len(episodes):
        raise ValueError(
            f"{scene} has episodes 0 to {len(episodes) - 1}, and no episode {min(indices.start, 0) or indices[-1]}"
        )
    with wrap_read_errors(navmesh):
        plan = build_plan(read_navmesh(navmesh.read_bytes(), start), np.array(list(footprints.values())))
    with wrap_read_errors(listing):
        return [build_home(episodes[i], plan) for i in indices], [listing, navmesh]


def read_votes(data_dir: str | None) -> dict[tuple[str, str], int]:
    """For each object and place, how many of Housekeep's ten annotators would keep it there. Six make it correct."""
    ranks, places, objects = (
        fetch_file([f"cos_eor/scripts/orm/amt_data/{name}"], data_dir)
        for name in ("data.npy", "room_recep.txt", "objects.txt")
    )
    place_names, object_names = (
        [normalize_name(line.replace("|", " ")) for line in file.read_text().splitlines()] for file in (places, objects)
    )
    # The file is a pickle, which is not safe to load. Its hash is checked, so the array's offset is known.
    table = np.fromfile(ranks, "<i8", len(place_names) * len(object_names) * 10, offset=372).reshape(
        len(place_names), -1, 10
    )
    votes = (table > 0).sum(axis=2).tolist()
    return {(name, place): votes[i][j] for i, place in enumerate(place_names) for j, name in enumerate(object_names)}
