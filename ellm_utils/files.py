"""Writing a file completely or not at all, reading a run's JSON files, and finding the shipped files."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]  # a checkout, or site-packages
# The directory of goals.json and agent.pt. A wheel installs it under a name that no other package has.
SHIPPED_DIRECTORY = PROJECT_DIRECTORY / ("ellm_results" if (PROJECT_DIRECTORY / "ellm_results").is_dir() else "results")


@contextlib.contextmanager
def create_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path`. A failure is an OSError, and leaves only the old file."""
    temporary = path.with_suffix(f".tmp{path.suffix}")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps the OSError of a failed write
        cause = str(error.__context__ or error).partition("\n")[0]
        raise OSError(f"cannot write {path} ({cause})") from None
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with create_atomically(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or cannot be read."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
