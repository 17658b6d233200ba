"""How much more memory this process may take before the kernel kills something."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kvferry.errors import LimitError
from kvferry.settings import format_size


class Headroom(NamedTuple):
    nbytes: int
    limited_by: str


def headroom(root: Path = Path("/")) -> Headroom:
    """The least of the host's available memory and what each enclosing cgroup has left."""
    meminfo = _counters(root / "proc/meminfo")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = meminfo["MemAvailable:"] * 1024 if meminfo else physical
    return min([Headroom(available, "the host's available memory"), *_cgroup_headrooms(root)])


def require_headroom(nbytes: int, what: str, remedy: str) -> None:
    room = headroom()
    if nbytes > room.nbytes:
        raise LimitError(
            f"{what} of {format_size(nbytes)} does not fit: {room.limited_by} leaves "
            f"{format_size(room.nbytes)}. {remedy}"
        )


def _cgroup_headrooms(root: Path) -> Iterator[Headroom]:
    for line in read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, limit_file, usage_file, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "memory", "total_"
            limit_file, usage_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            if (limit := read_or_empty(folder / limit_file).strip()).isdigit():
                stat = _counters(folder / "memory.stat")
                reclaimable = sum(stat.get(f"{prefix}{age}_file", 0) for age in _FILE_AGES)
                used = int(read_or_empty(folder / usage_file) or 0) - reclaimable
                cause = f"the cgroup's memory limit of {format_size(int(limit))}"
                yield Headroom(max(0, int(limit) - used), cause)


_FILE_AGES = ("active", "inactive")


def _counters(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value, *_ in map(str.split, read_or_empty(path).splitlines())
    }


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # not every system has these files
        return ""
