"""The Housekeep simulator: its rules on small homes, upstream's formats, and the download."""

import functools
import gzip
import http.server
import json
import math
import os
import struct
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pooch
import pytest
from conftest import ROOM
from gymnasium.utils.env_checker import check_env
from housekeep_solver import solve

from ellm_envs.housekeep import data as housekeep_data
from ellm_envs.housekeep.env import HousekeepEnv, load_homes
from ellm_envs.housekeep.home import BUILT_IN
from ellm_envs.housekeep.physics import DOWN, FORWARD, GRAB, LEFT, RIGHT, UP

LISTING = "data/datasets/cos_eor_v11_pruned/val/Merom_0_int.json.gz"
NAVMESH = "data/scene_datasets/igibson/scenes/Merom_0_int_approx.navmesh"


def play(env, *actions):
    return [env.step(action) for action in actions]


def get_position(env):
    return env.batch.robots[["x", "z"]][0].item()


@pytest.fixture
def room(home_file):
    env = HousekeepEnv(str(home_file))
    env.reset()
    return env


@pytest.mark.parametrize("obs", ["symbolic", "pixels"])
def test_it_is_a_gymnasium_environment(obs):
    check_env(gym.make("EllmHousekeep-v0", obs=obs, render_mode="rgb_array").unwrapped)


def test_the_solver_tidies_the_built_in_home():
    assert solve(HousekeepEnv())[0] == 1


@pytest.mark.skipif(
    "HOUSEKEEP_DATA" not in os.environ, reason="set HOUSEKEEP_DATA to a directory with Housekeep's files"
)
@pytest.mark.parametrize("episode", [15, 53, 80, 171])
def test_the_solver_finishes_the_study_tasks(episode):
    env = HousekeepEnv("Benevolence_1_int", episode, os.environ["HOUSEKEEP_DATA"])
    assert len(env.objects) == 5 and env.reset()[1]["truth"]["success_rate"] == 0 and solve(env)[0] == 1


def test_moves_have_the_papers_sizes(room):
    play(room, FORWARD)
    assert get_position(room) == pytest.approx((2, 2.25))
    play(room, LEFT, FORWARD, *[DOWN] * 5, UP)  # facing +z, with z drawn downwards, left is +x
    assert (*get_position(room), room.batch.robots["tilt"][0]) == pytest.approx(
        (2 + 0.25 * math.sin(math.pi / 9), 2.25 + 0.25 * math.cos(math.pi / 9), -2)
    )


def test_the_robot_stops_at_furniture_and_slides_along_it(room):
    play(room, *[FORWARD] * 20)
    assert get_position(room) == pytest.approx((2, 3.5 - 0.2), abs=0.03)
    play(room, LEFT, FORWARD)
    assert get_position(room) == pytest.approx((2 + 0.25 * math.sin(math.pi / 9), 3.3), abs=0.03)


def test_walls_and_furniture_hide_what_is_behind_them(room, home_file):
    assert {"mug", "kitchen table"} <= set(room.reset()[1]["visible"])
    for hidden in (
        ROOM.replace("furniture = [", 'furniture = [{ name = "screen", x = [0, 4], y = [0, 2.5], z = [2.9, 3.0] },'),
        ROOM.replace("{ x = [0, 4], z = [0, 4] }", "{ x = [0, 4], z = [0, 2.9] }, { x = [0, 4], z = [3.0, 4] }"),
    ):
        home_file.write_text(hidden)
        assert not {"mug", "kitchen table"} & set(HousekeepEnv(str(home_file)).reset()[1]["visible"])


def test_the_view_holds_codes_and_depths(room):
    obs = room.reset()[0]
    codes, depths = obs[:162].reshape(2, 9, 9)
    assert [room.names[code] for code in codes[[0, 3, 4, 6], 4]] == ["ceiling", "wall", "mug", "kitchen table"]
    assert depths[4, 4] == (3.75 - 0.15 - 2) // 0.25


def test_a_grab_reaches_3_m_through_the_centre_only(home_file):
    home_file.write_text(ROOM.replace("start = [2, 2]", "start = [2, 0.5]").replace("x = [0, 4], y", "x = [0, 1], y"))
    env = HousekeepEnv(str(home_file))
    assert "mug" in env.reset()[1]["visible"]
    assert play(env, GRAB)[-1][4]["carried"] == ()  # 3.1 m
    assert play(env, FORWARD, LEFT, GRAB)[-1][4]["carried"] == ()
    assert play(env, RIGHT, GRAB)[-1][4]["carried"] == ("mug",)


def test_the_true_reward_and_the_end_of_an_episode(room):
    steps = play(room, GRAB, GRAB, *[LEFT] * 9, GRAB)  # the second grab is at the wall
    assert [reward for _, reward, *_ in steps if reward] == [2.5, -0.2, 2.5]
    assert [step[2] for step in steps] == [False] * 11 + [True]
    assert steps[-1][4]["action"] == {
        "name": "grab or release",
        "took_effect": True,
        "object": "mug",
        "place": "kitchen shelf",
    }
    room.reset()
    assert [step[3] for step in play(room, *[UP] * 1000)] == [False] * 999 + [True]


def test_gymnasiums_time_limit_replaces_the_default():
    env = gym.make("EllmHousekeep-v0", max_episode_steps=1500)
    env.reset()
    assert [step[3] for step in play(env, *[UP] * 1500)] == [False] * 1499 + [True]


def test_only_the_first_carry_pays(room):
    steps = play(room, GRAB, DOWN, GRAB, UP, GRAB, *[LEFT] * 9, GRAB)
    assert [steps[i][1] for i in (0, 2, 4, -1)] == [2.5, -0.25, 0, 0] and steps[-1][4]["truth"]["success_rate"] == 1


def test_a_full_piece_takes_no_more(home_file):
    text = ROOM.replace("x = [0, 4], y = [0, 2], z = [0, 0.3]", "x = [1.9, 2.1], y = [0, 2], z = [0, 0.2]")
    home_file.write_text(
        text.replace("objects = [", 'objects = [{ name = "hat", on = "kitchen shelf", belongs = ["kitchen table"] },')
    )
    env = HousekeepEnv(str(home_file))
    env.reset()
    info = play(env, GRAB, *[LEFT] * 9, GRAB)[-1][4]
    assert (info["target"], info["carried"]) == ("kitchen shelf", ("mug",))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_home_file_as_people_save_it(home_file, encoding):
    home_file.write_bytes(BUILT_IN.read_text().upper().replace("\n", "\r\n\r\n").encode(encoding))
    saved, clean = HousekeepEnv(str(home_file)), HousekeepEnv()
    assert saved.names == clean.names and solve(saved) == solve(clean)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("start = [2, 2]", "start = [2, 2", "line"),
        ("start = [2, 2]", "", "must have the keys start"),
        ("start = [2, 2]", "start = [2, 3.7]", "the start must be on a floor"),
        ("start = [2, 2]", "start = [2, nan]", "2 numbers"),
        ("z = [0, 4]", "z = [0, 4000]", "z of floor 1 must be 2 numbers within 50"),
        ("z = [0, 0.3]", "z = [7, 8]", "the kitchen shelf is not on or above any floor"),
        ('on = "kitchen table"', 'on = "kitchen tabel"', "kitchen tabel"),
        ('on = "kitchen table"', 'on = "kitchen shelf"', "starts where it belongs"),
        ('name = "mug"', 'name = "kitchen table"', "two things are named"),
        ('name = "mug"', 'name = "floor"', "is the simulator's"),
        ("start = [2, 2]", "#" * 100_000, "larger than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_home_file_is_refused(home_file, old, new, cause):
    home_file.write_text(ROOM.replace(old, new))
    with pytest.raises(ValueError, match=f"cannot read {home_file}: .*{cause}"):
        HousekeepEnv(str(home_file))


def navmesh():
    """A roof, which is the largest island; then a floor from (0, 0) to (4, 2) in two squares."""
    roof = [(-1, 2.7, -1), (-1, 2.7, 3), (5, 2.7, 3), (5, 2.7, -1)]
    vertices = np.array(roof + [(x, 0.1, z) for x in (0, 2, 4) for z in (0, 2)], "<f4")
    polygons = [((0, 1, 2, 3), (0, 0, 0, 0)), ((4, 5, 7, 6), (0, 0, 3, 0)), ((6, 7, 9, 8), (2, 0, 0, 0))]
    header = struct.pack("<4s2i36x4si16x2i68x", b"TESM", 1, 1, b"VAND", 7, len(polygons), len(vertices))
    return (
        header
        + vertices.tobytes()
        + b"".join(struct.pack("<I6H6HHBB", 0, *c, 0, 0, *n, 0, 0, 1, 4, 0) for c, n in polygons)
    )


def listing(scene="Merom_0_int"):
    keys = ["living_room_0-coffee_table_1_0.urdf", "None-window_2_0.urdf"]
    episode = {
        "scene_id": f"data/scene_datasets/igibson/scenes/{scene}.glb",
        "start_position": [1, 0.1, 1],
        "start_rotation": [0, -math.sqrt(0.5), 0, math.sqrt(0.5)],
        "recs_keys": keys,
        "recs_cats": ["coffee_table", "window"],
        "recs_pos": [[4.5, 0.3, 1], [-0.3, 1.3, 1]],
        "recs_packers": {
            keys[0]: {"bottom_left": [4.2, 0.5], "size": [0.6, 1]},
            keys[1]: {"bottom_left": [-0.4, 0], "size": [0.2, 2]},
        },
        "objs_pos": [[4.5, 0.7, 1], [4.5, 0.7, 0.6]],
        "start_matrix": [[1.0, 1.0], [0.0, 0.0]],
        "end_matrix": [[0.0, 1.0], [1.0, 0.0]],
    }
    return gzip.compress(
        json.dumps({"episodes": [episode | {"objs_cats": [f"toy_{i}", "vase"]} for i in range(5)]}).encode()
    )


@pytest.fixture
def upstream(tmp_path):
    load_homes.cache_clear()
    for path, data in {LISTING: listing(), NAVMESH: navmesh()}.items():
        (tmp_path / "upstream" / path).parent.mkdir(parents=True)
        (tmp_path / "upstream" / path).write_bytes(data)
    return tmp_path / "upstream"


def test_upstreams_formats(upstream):
    env = HousekeepEnv("merom_0_INT", 3, str(upstream))
    assert env.reset()[1]["truth"] == {
        "success_rate": 0,
        "lies_on": {"toy 3": "living room coffee table"},
        "correct": {"toy 3": {"window"}},
    }
    assert env.batch.boxes[0] == pytest.approx(
        np.array([[4.2, 0, 0.5, 4.8, 0.6, 1.5], [-0.4, 1, 0, -0.2, 1.6, 2], [4.35, 0.6, 0.85, 4.65, 0.9, 1.15]])
    )
    play(env, *[FORWARD] * 30)
    assert get_position(env) == pytest.approx((4, 1))  # the floor's end, not the roof's
    assert solve(env)[0] == 1


def test_a_fifth_of_several_episodes_is_held_out(upstream):
    def drawn(held_out):
        env = HousekeepEnv("Merom_0_int", 0, str(upstream), episodes=5, held_out=held_out)
        return {name for seed in range(40) for name in env.reset(seed=seed)[1]["truth"]["correct"]}

    assert (drawn(False), drawn(True)) == ({"toy 0", "toy 1", "toy 2", "toy 3"}, {"toy 4"})


@pytest.mark.parametrize(
    ("path", "data", "cause"),
    [
        (LISTING, None, "has no .*Merom_0_int.json.gz"),
        (LISTING, listing()[:-20], "Merom_0_int.json.gz: Compressed file ended"),
        (LISTING, listing("Rs_int"), "Merom_0_int.json.gz: it holds episodes of Rs_int"),
        (LISTING, gzip.compress(b"{}"), "Merom_0_int.json.gz: it lacks 'episodes'"),
        (NAVMESH, b"<html>" * 50, "approx.navmesh: it is not a navmesh"),
        (NAVMESH, navmesh()[:-5], "cannot read .*approx.navmesh"),
    ],
    ids=range(6),
)
def test_a_bad_data_file_is_named(upstream, path, data, cause):
    (upstream / path).write_bytes(data) if data else (upstream / path).unlink()
    with pytest.raises(ValueError, match=cause):
        HousekeepEnv("Merom_0_int", 0, str(upstream))


@pytest.mark.parametrize(
    ("scene", "episode", "cause"),
    [
        ("Merom_0_int", 5, "0 to 4, and no episode 5"),
        ("Merom_0_int", -1, "no episode -1"),
        ("Merom", 0, "Rs_int"),
        (None, 1, "one episode"),
    ],
)
def test_a_bad_scene_or_episode_is_named(upstream, scene, episode, cause):
    with pytest.raises(ValueError, match=cause):
        HousekeepEnv(scene, episode, str(upstream))


@pytest.fixture
def server(upstream, tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=upstream)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(housekeep_data, "UPSTREAM", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(housekeep_data, "DOWNLOADS", tmp_path / "downloads")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_files_are_downloaded_once(server, upstream, monkeypatch):
    monkeypatch.setitem(housekeep_data.SHA256, "scenes/Merom_0_int_approx.navmesh", pooch.file_hash(upstream / NAVMESH))
    assert HousekeepEnv("Merom_0_int", 1).objects == ("toy 1",)
    server.shutdown()
    server.server_close()
    assert HousekeepEnv("Merom_0_int", 2).objects == ("toy 2",)
    with pytest.raises(ValueError, match="cannot download .*Rs_int.json.gz"):
        HousekeepEnv("Rs_int")


def test_a_file_with_another_hash_is_refused(server, upstream, monkeypatch):
    monkeypatch.setitem(housekeep_data.SHA256, "scenes/Merom_0_int_approx.navmesh", "0" * 64)
    for data_dir in (None, str(upstream)):
        with pytest.raises(ValueError, match=r"approx.navmesh.*SHA-?256"):
            HousekeepEnv("Merom_0_int", 0, data_dir)
    assert not Path(housekeep_data.DOWNLOADS, NAVMESH).exists()
