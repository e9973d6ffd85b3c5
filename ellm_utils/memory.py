"""The memory that this process may still allocate."""

from pathlib import Path

import psutil


def get_available_memory(root: Path = Path("/")) -> int:
    """Available bytes, within the limits of the process's control group and that group's parents."""
    available, groups = psutil.virtual_memory().available, root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for directory in (group, *group.parents):
            for name in (directory / "memory.max", "memory" / directory / "memory.limit_in_bytes"):  # v2, v1
                file = root / "sys/fs/cgroup" / name
                if file.exists() and file.read_text().strip().isdigit():
                    available = min(available, int(file.read_text()) - psutil.Process().memory_info().rss)
    return available
