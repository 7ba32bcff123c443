"""Reads a series: a folder of patches, whose file `series` lists them in order, as in quilt.

A subfolder that is named after a runtime package holds the series of that companion.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import transaction
from enginekiln.base.document import FORMAT
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.size import format_size
from enginekiln.base.text import decode_saved, encode
from enginekiln.engines import engine_named, package_name
from enginekiln.patches.diff import Diff
from enginekiln.patches.diff_reader import read_diff

# Ends the version of a wheel that has no patches.
UNPATCHED = "stock"
MAX_PATCH_BYTES = 64 << 20
_SUFFIXES = (".patch", ".diff")
# Files that probably hold a patch, but that we do not read.
_OTHER_SUFFIXES = r"(?i)\.(eml|mbox|(patch|diff)\.(txt|gz|bz2|xz))$"
_warn_once = cache(warn)


class Patch(NamedTuple):
    name: str
    source: str  # The file as messages name it.
    diff: Diff

    @property
    def sha256(self) -> str:
        """The hash of the canonical diff, which does not depend on how an editor saved it."""
        return hashlib.sha256(self.diff.render()).hexdigest()


def patch_set(patches: list[Patch]) -> str:
    """Return the part of a wheel's version that changes whenever its patches do."""
    if not patches:
        return UNPATCHED
    summary = "".join(f"{p.name}\0{p.diff.subject}\0{p.sha256}\n" for p in patches)
    return "p" + hashlib.sha256(encode(summary)).hexdigest()[:10]


def read_patch_bytes(path: Path, source: str) -> bytes:
    if path.stat().st_size > MAX_PATCH_BYTES:
        raise InputError(f"{source} is larger than {format_size(MAX_PATCH_BYTES)}. Split it.")
    return path.read_bytes()


def read_series(folder: Path) -> list[Patch]:
    """Read a folder's patches in order."""

    def read(name: str) -> Patch:
        source = f"{folder}/{name}"
        return Patch(name, source, read_diff(read_patch_bytes(folder / name, source), source))

    return transaction.read_whole(folder, lambda: list(map(read, patch_names(folder, str(folder)))))


def read_series_if_any(folder: Path) -> list[Patch]:
    """Read a lane's series, whose folder does not exist until it has a patch."""
    return transaction.read_whole(folder, lambda: read_series(folder) if folder.exists() else [])


def patch_names(folder: Path, shown: str) -> list[str]:
    """List the patches in the order of `series`, or by name if there is no such file.

    A patch that would be left out silently is an error.
    """
    if not folder.is_dir():
        raise InputError(f"{shown} is not a folder. Name the folder that holds the patches.")
    present = sorted(
        path.name
        for path in folder.iterdir()
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )
    if not (folder / "series").exists():
        if stray := next(strays(folder), None):
            raise InputError(
                f"{shown}/{stray} would be left out. {_where_patches_go(shown)} "
                "Or list the patches to apply in a file named `series`."
            )
        return present
    names: list[str] = []
    text = decode_saved(read_patch_bytes(folder / "series", f"{shown}/series"), f"{shown}/series")
    lines = text.splitlines()
    for number, line in enumerate(lines, 1):
        where = f"{shown}/series:{number}"
        if name := entry_of(line, where):
            if name in names:
                raise InputError(f"{where}: {name} is listed twice. Remove one line.")
            if not (folder / name).is_file():
                raise InputError(f"{where}: there is no file {name}. Add it, or remove the line.")
            names.append(name)

    def is_forgotten(name: str) -> bool:
        return name not in names and not any(comments_out(line, name) for line in lines)

    if name := next(filter(is_forgotten, present), ""):
        raise InputError(
            f"{shown}/{name} is not in {shown}/series. Add a line for it, or remove the file. "
            f"The line `# {name}` keeps it and leaves it out."
        )
    for stray in strays(folder):
        if is_forgotten(top := stray.partition("/")[0]):
            _warn_once(
                f"{shown}/{stray} is not in the series, and is left out. "
                f"{_where_patches_go(shown)} Or add the line `# {top}` to the series."
            )
            break
    return names


def comments_out(line: str, name: str) -> bool:
    """Say whether a line of `series` is a comment that starts with this name."""
    return name in line and bool(re.match(rf"\s*#[#\s]*(\./)?{re.escape(name)}([\s:,;/]|$)", line))


def _is_companion_folder(folder: Path) -> bool:
    return bool(engine_named(folder.name)) or (folder / "series").is_file()


def companion_folders(folder: Path) -> dict[str, Path]:
    """Return the subfolders that hold companions' series, by package name."""
    found = filter(_is_companion_folder, filter(Path.is_dir, sorted(folder.glob("[!.]*"))))
    series = folder / "series"
    lines = decode_saved(series.read_bytes(), series).splitlines() if series.is_file() else []
    return {
        package_name(path.name): path
        for path in found
        if engine_named(path.name) or not any(comments_out(line, path.name) for line in lines)
    }


def strays(folder: Path) -> Iterator[str]:
    """Yield the files that look like patches, but have another suffix or are in a subfolder."""
    for path in sorted(folder.glob("[!.]*")):
        if not path.is_dir():
            if re.search(_OTHER_SUFFIXES, path.name):
                yield path.name
        elif not _is_companion_folder(path):
            for parent, folders, files in os.walk(path):
                folders[:] = sorted(name for name in folders if name[0] != ".")
                for name in sorted(files):
                    is_patch = name.lower().endswith(_SUFFIXES) or re.search(_OTHER_SUFFIXES, name)
                    if is_patch and name[0] != ".":
                        yield str(Path(parent, name).relative_to(folder))


def _where_patches_go(shown: str) -> str:
    return (
        f"To apply it, put it directly in {shown} as a .patch file. Another package's patches need "
        "a folder with its name, and a `series` of their own."
    )


def entry_of(line: str, where: str) -> str:
    """Return the patch that a line of `series` names, or "" for a comment or a blank line."""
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
