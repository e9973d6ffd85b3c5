"""Digests that tell runs apart by their content, and not by their paths."""

import ast
import functools
import hashlib
import json
import site
import sysconfig
from pathlib import Path
from typing import Any

from ellm_utils.files import PROJECT_DIRECTORY
from ellm_utils.flags import RESUMABLE_SETTINGS, Role, list_flags

LIBRARY_DIRECTORIES = {*site.getsitepackages(), site.USER_SITE, sysconfig.get_path("stdlib")}
CONTENT_PREFIX = "content:"


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def describe_syntax(node: Any) -> Any:
    """A syntax tree as lists, without docstrings and without the empty fields in which Python versions differ."""
    if isinstance(node, list):
        is_docstring = [isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant) for item in node]
        return [describe_syntax(item) for item, is_skipped in zip(node, is_docstring, strict=True) if not is_skipped]
    if isinstance(node, ast.JoinedStr):  # some versions add empty parts to an f-string
        return describe_syntax([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = {name: describe_syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, fields]
    return repr(node)


@functools.cache
def analyze_source(source: bytes) -> tuple[str, set[str]]:
    """A digest that ignores comments and formatting, and the top-level names of the imported modules."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # such a file has trained no run
        return "", set()
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return compute_digest(describe_syntax(tree))[:8], {module.partition(".")[0] for module in modules}


def hash_script(path: Path) -> str:
    return analyze_source(path.read_bytes())[0]


def hash_code(script: Path) -> str:
    """A digest of the script, and of each module and whole package that it imports from this project or beside it."""
    paths, visited_names = [script], set[str]()
    for path in paths:  # the list grows as imports are found
        for name in analyze_source(path.read_bytes())[1] - visited_names:
            visited_names.add(name)
            for directory in {script.resolve().parent, PROJECT_DIRECTORY}:
                if name.startswith("ellm_") or str(directory) not in LIBRARY_DIRECTORIES:
                    paths += [*directory.glob(f"{name}.py"), *directory.glob(f"{name}/**/*.py")]
    return compute_digest(sorted(set(map(hash_script, paths))))[:8]


def describe_content(path: Path) -> str:
    """A digest of a file's bytes, or of all files in a directory."""
    digest = hashlib.sha256()
    for file in [path, *sorted(path.rglob("*"))]:
        if file.is_file():
            digest.update(file.read_bytes())
    return CONTENT_PREFIX + digest.hexdigest()[:16]


def get_settings(args: Any) -> dict[str, Any]:
    """The flags that can change a result. One that names a file or directory has its content's digest as its value."""
    operational_flags = list_flags(type(args), Role.OPERATIONAL)
    settings = {name: value for name, value in vars(args).items() if name not in operational_flags}
    for name in list_flags(type(args), Role.NAME_OR_PATH):
        if settings[name] and (path := Path(settings[name]).expanduser()).exists():
            settings[name] = describe_content(path)
    return settings


def list_changed_settings(args: Any, saved: dict[str, Any]) -> list[str]:
    """The names of the settings in which `args` differ from the `saved` ones. A new flag must be at its default."""
    saved = vars(type(args)()) | saved
    return [
        name
        for name, value in get_settings(args).items()
        if name not in RESUMABLE_SETTINGS and saved[name] not in (value, getattr(args, name))
    ]


def describe_guide(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A pretrained agent's identity, which all seeds of one method share."""
    ignored = RESUMABLE_SETTINGS | {"seed", "exp_name"}
    settings = {name: value for name, value in checkpoint["settings"].items() if name not in ignored}
    description = {"script": checkpoint["script"], "steps": checkpoint["progress"]["global_step"]}
    return description | checkpoint["identity"] | {"settings": compute_digest(settings)}
