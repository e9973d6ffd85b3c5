"""The numba decorator of every kernel. Import this module before `crafter`, which imports `opensimplex`."""

import functools
import importlib
import sys
import tempfile
from typing import Any

import numba
from numba.core import event

# Without the GIL, threads can step disjoint slices of a batch. The error model removes checks for division by zero.
kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
# numba compiles a kernel again for each literal or narrower integer that it is given. This cast avoids that.
int64: Any = numba.int64


@functools.cache
def announce_compilation() -> None:
    print("Compiling the simulator. This takes under a minute, and the result is cached.", file=sys.stderr)


class CompilationListener(event.Listener):
    def on_start(self, compilation: Any) -> None:
        if compilation.data["dispatcher"].py_func.__module__.startswith("ellm_envs"):
            announce_compilation()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", CompilationListener())

try:  # numba raises at decoration if neither the package directory nor the user's cache directory is writable
    kernel(announce_compilation.__wrapped__)
    importlib.import_module("opensimplex")
except RuntimeError:
    temporary_cache = tempfile.TemporaryDirectory(prefix="ellm-numba-")
    numba.config.CACHE_DIR = temporary_cache.name  # type: ignore[attr-defined]
