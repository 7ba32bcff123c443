"""A folder of patches and the order in which they apply."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.document import FORMAT
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved, encode
from enginekiln.patches.diff import Diff
from enginekiln.patches.diff_reader import read_diff

UNPATCHED = "stock"
MAX_PATCH_BYTES = 64 << 20
_SUFFIXES = (".patch", ".diff")


class Patch(NamedTuple):
    name: str
    source: str  # The file as messages name it.
    diff: Diff

    @property
    def sha256(self) -> str:
        """Of the canonical diff, so that how an editor saved it does not matter."""
        return hashlib.sha256(self.diff.render()).hexdigest()


def patch_set(patches: list[Patch]) -> str:
    """The part of a wheel's version that changes when its patches do."""
    if not patches:
        return UNPATCHED
    summary = "".join(f"{p.name}\0{p.diff.subject}\0{p.sha256}\n" for p in patches)
    return "p" + hashlib.sha256(encode(summary)).hexdigest()[:10]


def read_patch_bytes(path: Path, source: str) -> bytes:
    if path.stat().st_size > MAX_PATCH_BYTES:
        raise InputError(f"{source} is larger than {MAX_PATCH_BYTES >> 20} MiB. Split it.")
    return path.read_bytes()


def read_series(folder: Path, shown_as: str | None = None) -> list[Patch]:
    shown = shown_as or str(folder)
    patches = []
    for name in patch_names(folder, shown):
        source = f"{shown}/{name}"
        patches.append(
            Patch(name, source, read_diff(read_patch_bytes(folder / name, source), source))
        )
    return patches


def read_series_if_any(folder: Path, shown_as: str | None = None) -> list[Patch]:
    """A lane has no folder until it has a patch."""
    return read_series(folder, shown_as) if folder.exists() else []


def patch_names(folder: Path, shown: str) -> list[str]:
    """The order of the `series` file or, without one, the order of the names."""
    if not folder.is_dir():
        raise InputError(f"{shown} is not a folder. Name the folder that holds the patches.")
    present = sorted(
        path.name
        for path in folder.iterdir()
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )
    if not (folder / "series").exists():
        return present
    names: list[str] = []
    text = decode_saved(read_patch_bytes(folder / "series", f"{shown}/series"), f"{shown}/series")
    for number, line in enumerate(text.splitlines(), 1):
        where = f"{shown}/series:{number}"
        if name := entry_of(line, where):
            if name in names:
                raise InputError(f"{where}: {name} is listed twice. Remove one line.")
            if not (folder / name).is_file():
                raise InputError(f"{where}: there is no file {name}. Add it, or remove the line.")
            names.append(name)
    for name in present:
        if name not in names:
            raise InputError(
                f"{shown}/{name} is not in {shown}/series. Add a line for it, or remove the file."
            )
    return names


def entry_of(line: str, where: str) -> str:
    version = re.fullmatch(r"\s*#\s*format:?\s*(\d+)\s*", line)
    if version and version[1] != str(FORMAT):
        raise InputError(
            f"{where}: this series has format {version[1]}, and this enginekiln reads "
            f"format {FORMAT}. Upgrade enginekiln."
        )
    # As in quilt, a comment may follow a name, and -p1 is the default.
    name = re.sub(r"(^|\s)#.*", "", line).strip().removesuffix(" -p1").strip().removeprefix("./")
    if "/" in name or "\0" in name or name == "..":
        raise InputError(f"{where}: {name!r} leaves the folder. Move the patch beside the series.")
    return name
