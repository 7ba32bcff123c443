"""The files that a repository's Dockerfiles and compose files hand to a script under a new name."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from enginekiln.base.text import decode

_RECIPE = re.compile(r"(?i)dockerfile|containerfile|\.(ya?ml|sh)$")
_SOURCE, _TARGET = r"([\w.+@${}/-]+)", r"(/[\w.+@/-]+)"
_MOUNT = re.compile(rf"(?<![\w.+@${{}}/-]){_SOURCE}[\"']?:{_TARGET}")
_COPY = re.compile(rf"^\s*(?:COPY|ADD) +(?:--(?!from)\S+ +)*{_SOURCE} +{_TARGET}\s*$")
_MAX_BYTES = 1 << 20


def renamings(tracked: Collection[Path]) -> dict[str, set[PurePosixPath]]:
    """Each fixed path, and how the paths of the files that are put there end."""
    found: dict[str, set[PurePosixPath]] = {}
    for line in _lines(tracked):
        for source, target in _MOUNT.findall(line) + _COPY.findall(line):
            # What leads to the repository differs with the folder from which a recipe runs.
            ending = PurePosixPath(re.sub(r"^(.*/)?(\.\.?|[^/]*\$[^/]*)/|^/+", "", source))
            if ending.name not in ("", PurePosixPath(target).name) and not target.endswith("/"):
                found.setdefault(target, set()).add(ending)
    return found


def _lines(tracked: Collection[Path]) -> Iterator[str]:
    for path in (path for path in tracked if _RECIPE.search(path.name)):
        is_readable = path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)
        if is_readable and path.stat().st_size <= _MAX_BYTES:
            lines = decode(path.read_bytes()).splitlines()
            yield from (line for line in lines if "/" in line and not line.lstrip().startswith("#"))


def nearest(endings: set[PurePosixPath], tracked: Collection[Path], script: Path) -> Path | None:
    """The one file with such an ending that shares the most folders with the script."""
    tails = tuple(f"/{ending}" for ending in endings)
    found = [path for path in tracked if str(path).endswith(tails)]
    for folder in script.parents:
        if inside := [path for path in found if path.is_relative_to(folder)]:
            return inside[0] if len(inside) == 1 else None
    return None
