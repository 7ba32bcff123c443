"""Finds the files that a repository's Dockerfiles and Compose files copy or mount by a new name.

A script that expects `/opt/fix.diff` can then be given the repository's `patches/01.diff` there.
"""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from enginekiln.base.text import decode

_LAUNCH_FILE = re.compile(r"(?i)dockerfile|containerfile|\.(ya?ml|sh)$")
_HOST_PATH, _TARGET = r"([\w.+@${}/-]+)", r"(/[\w.+@/-]+)"
_MOUNT = re.compile(rf"(?<![\w.+@${{}}/-]){_HOST_PATH}[\"']?:{_TARGET}")
_COPY = re.compile(rf"^\s*(?:COPY|ADD) +(?:--(?!from)\S+ +)*{_HOST_PATH} +{_TARGET}\s*$")
_MAX_BYTES = 1 << 20


def renamings(tracked: Collection[Path]) -> dict[str, set[PurePosixPath]]:
    """Map each path in the container to the tails of the host paths that are put there."""
    found: dict[str, set[PurePosixPath]] = {}
    for line in _lines(tracked):
        for host_path, target in _MOUNT.findall(line) + _COPY.findall(line):
            # Drop the start of the path, which depends on the folder in which Docker runs.
            ending = PurePosixPath(re.sub(r"^(.*/)?(\.\.?|[^/]*\$[^/]*)/|^/+", "", host_path))
            if ending.name not in ("", PurePosixPath(target).name) and not target.endswith("/"):
                found.setdefault(target, set()).add(ending)
    return found


def _lines(tracked: Collection[Path]) -> Iterator[str]:
    """Yield the lines with a path in them, from the tracked files that may start a container."""
    for path in (path for path in tracked if _LAUNCH_FILE.search(path.name)):
        is_readable = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
        if is_readable and path.stat().st_size <= _MAX_BYTES:
            lines = decode(path.read_bytes()).splitlines()
            yield from (line for line in lines if "/" in line and not line.lstrip().startswith("#"))


def nearest(endings: set[PurePosixPath], tracked: Collection[Path], script: Path) -> Path | None:
    """Find the one file with such a tail that shares the most folders with the script."""
    tails = tuple(f"/{ending}" for ending in endings)
    found = [path for path in tracked if str(path).endswith(tails)]
    for folder in script.parents:
        if inside := [path for path in found if path.is_relative_to(folder)]:
            return inside[0] if len(inside) == 1 else None
    return None
