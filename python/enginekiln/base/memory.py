"""Tells how much memory this process and its children can still take."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_GIB = 1 << 30
# For cgroups v2 and v1: the mount, the files of the limit and the use, and the counters' prefix.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_gb(root: Path = Path("/")) -> float:
    """Return the GiB that are left without swapping, on the machine and in each cgroup above us."""
    fields = dict(re.findall(r"(\w+): +(\d+) kB", (root / "proc/meminfo").read_text()))
    return max(min([int(fields["MemAvailable"]) << 10, *_left_in_cgroups(root)]), 0) / _GIB


def _left_in_cgroups(root: Path) -> Iterator[int]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, used, prefix = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            # A container does not show every level, and a level with no limit says "max".
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                counts = (folder / "memory.stat").read_text()
                cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", counts, re.M)
                yield left + sum(map(int, cache))
