"""The numba decorator of every kernel. Import this module before `crafter`, which imports `opensimplex`.

numba's own cache has two defects. It checks only a kernel's own file, although the compiled code includes constants and
functions from other files. It also raises or crashes on a damaged file. numba has no public hook for reading a cache
entry, so `KernelCache` subclasses the cache. tests/test_kernel_cache.py tests it against the installed numba.
"""

import ast
import functools
import hashlib
import importlib.util
import pickle
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba.core import caching, event, serialize
from numba.extending import is_jitted

Namespace = dict[str, Any]  # the globals of a module
LIBRARY_DIRECTORIES = {"site-packages", "dist-packages"}
# numba compiles a kernel again for each literal or narrower integer that it is given. This cast avoids that.
int64: Any = numba.int64


class ModuleSource(NamedTuple):
    spec: object  # `importlib.reload` replaces it
    digest: bytes
    imported_names: list[str]


module_sources: dict[str, ModuleSource] = {}  # by path


def is_project_module(namespace: Namespace) -> bool:
    """Whether the module is a Python file of `ellm_envs`, or of anything else but an installed or standard library."""
    path = Path(namespace.get("__file__") or "")
    package = namespace.get("__name__", "").partition(".")[0]
    is_library = package in sys.stdlib_module_names or not LIBRARY_DIRECTORIES.isdisjoint(path.parts)
    return path.suffix == ".py" and (package == __package__ or not is_library)


def list_imported_names(source: bytes, package: str | None) -> list[str]:
    """The absolute name of everything that `source` imports, some of which are not modules."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return names


def read_module_source(namespace: Namespace) -> ModuleSource:
    """The file is read once per import, so that a later edit is not attributed to the code that is already loaded."""
    path, spec = namespace["__file__"], namespace.get("__spec__")
    if path not in module_sources or module_sources[path].spec is not spec:
        source = Path(path).read_bytes()
        imported_names = list_imported_names(source, namespace.get("__package__"))
        module_sources[path] = ModuleSource(spec, hashlib.sha256(source).digest(), imported_names)
    return module_sources[path]


def collect_source_digests(namespace: Namespace, digests: dict[str, bytes]) -> None:
    """Add to `digests` the module and every project module that it imports, directly or indirectly."""
    if namespace.get("__file__") in digests or not is_project_module(namespace):
        return

    source = read_module_source(namespace)
    digests[namespace["__file__"]] = source.digest
    for name in source.imported_names:
        collect_source_digests(getattr(sys.modules.get(name), "__dict__", {}), digests)


class KernelSerializer(caching.CompileResultCacheImpl):
    """Stores compiled code with the digests of its sources, and compressed, because zlib verifies a checksum."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        digests: dict[str, bytes] = {}
        collect_source_digests(function.__globals__, digests)
        self.version = function.__code__.co_firstlineno, list(digests.values())

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """numba's file name without the line number, so that an edited kernel overwrites its stale files."""
        return super().get_filename_base(fullname, abiflags).replace(f"-{self.locator.get_disambiguator()}.", ".")

    def reduce(self, compile_result: Any) -> tuple[object, bytes]:
        return self.version, zlib.compress(serialize.dumps(super().reduce(compile_result)))

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        """The compiled code, or None, which is a cache miss, if it was compiled from other sources."""
        version, compressed = payload
        if version != self.version:
            return None
        return super().rebuild(target_context, pickle.loads(zlib.decompress(compressed)))


class KernelCache(caching.FunctionCache):
    _impl_class = KernelSerializer

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling a damaged file can raise any exception
            self.flush()  # numba reads the index again when it saves the recompiled kernel
            return None


def kernel(function: Callable) -> Any:
    # Without the GIL, threads can step disjoint slices of a batch. The error model removes checks for division by zero.
    dispatcher: Any = numba.njit(function, nogil=True, error_model="numpy")
    dispatcher._cache = KernelCache(function)  # `cache=True` assigns numba's FunctionCache here
    return dispatcher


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

# World generation calls opensimplex's cached functions, whose files can be damaged too.
for noise_function in filter(is_jitted, vars(importlib.import_module("opensimplex.internals")).values()):
    noise_function._cache = KernelCache(noise_function.py_func)  # type: ignore[attr-defined]
