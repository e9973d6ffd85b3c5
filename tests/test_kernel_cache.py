"""The cache of compiled kernels, on a stand-in package whose modules are imported afresh for each call."""

import importlib
import sys

import numba
import pytest

from ellm_envs import jit

SOURCES = {
    "stand_in_settings.py": "SCALE = 1\n",
    "stand_in/__init__.py": "",
    "stand_in/names.py": "import stand_in_settings\nOFFSET = 7 * stand_in_settings.SCALE\n",
    "stand_in/unrelated.py": "SPEED = 1\n",
    "stand_in/state.py": """
from ellm_envs.jit import kernel
DAY_LENGTH = 300
@kernel
def get_time(step):
    return step % DAY_LENGTH
""",
    "stand_in/rules.py": """
from ellm_envs.jit import kernel
from stand_in.state import get_time
from . import names
@kernel
def advance(step):
    return get_time(step) + names.OFFSET
""",
}


def unload_package():
    for name in [name for name in sys.modules if name.startswith("stand_in")]:
        del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "stand_in").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python misses an edit of equal size in the same second
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path
    unload_package()


def run_kernel():
    """The result of `advance(250)` after a new import, and whether it was compiled."""
    unload_package()
    importlib.import_module("stand_in.unrelated")
    advance = importlib.import_module("stand_in.rules").advance
    return advance(250), bool(advance.stats.cache_misses)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("stand_in/state.py", "300", "100", 57),
        ("stand_in/state.py", "step %", "step +", 557),
        ("stand_in/names.py", "7", "8", 258),
        ("stand_in_settings.py", "1", "2", 264),
    ],
)
def test_a_kernel_follows_an_edit_of_any_imported_file(project, name, old, new, expected):
    assert run_kernel() == (257, True)
    replace_text(project / name, old, new)
    assert run_kernel() == (expected, True)
    assert run_kernel() == (expected, False)


def test_a_kernel_follows_a_reverted_edit(project):
    replace_text(project / "stand_in/state.py", "300", "100")
    assert run_kernel() == (57, True)
    replace_text(project / "stand_in/state.py", "100", "300")
    assert run_kernel() == (257, True)


def test_an_edit_of_a_file_that_is_not_imported_keeps_the_cache(project):
    run_kernel()
    replace_text(project / "stand_in/unrelated.py", "1", "2")
    assert run_kernel() == (257, False)


def test_an_edit_after_the_import_is_not_attributed_to_the_loaded_code(project):
    importlib.import_module("stand_in.state")
    replace_text(project / "stand_in/state.py", "300", "100")
    assert importlib.import_module("stand_in.rules").advance(250) == 257
    assert run_kernel() == (57, True)


def zero_middle_bytes(content):
    middle = len(content) // 2
    return content[:middle] + bytes(64) + content[middle + 64 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-20], zero_middle_bytes])
def test_a_damaged_file_is_recompiled_and_replaced(project, suffix, damage):
    run_kernel()
    for path in project.rglob(f"*.{suffix}"):
        path.write_bytes(damage(path.read_bytes()))
    assert run_kernel() == (257, True)
    assert run_kernel() == (257, False)


def test_an_edit_leaves_no_stale_files(project):
    run_kernel()
    paths = set(project.rglob("*.nb?"))
    replace_text(project / "stand_in/state.py", "300", "100\n\n")
    assert run_kernel() == (57, True)
    assert set(project.rglob("*.nb?")) == paths and len(paths) == 4


def test_the_noise_library_has_the_same_cache():
    assert isinstance(importlib.import_module("opensimplex.internals")._noise3._cache, jit.KernelCache)


@pytest.mark.parametrize(
    ("module_name", "included", "excluded"),
    [("crafter.env", "crafter_names.py", "physics.py"), ("housekeep.physics", "home.py", "state.py")],
)
def test_a_simulator_does_not_depend_on_the_other(module_name, included, excluded):
    digests = {}
    jit.collect_source_digests(vars(importlib.import_module(f"ellm_envs.{module_name}")), digests)
    assert any(path.endswith(included) for path in digests)
    assert not any(path.endswith(excluded) for path in digests)
