"""Packs a fork's folder or commit as a zip, together with a list of what the zip leaves out.

Only the engine knows whether such a file belongs to its package, so `lanes.source_overlay` decides
from that list whether the fork's wheel can do without it.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document, git
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_private
from enginekiln.base.size import format_size
from enginekiln.base.text import decode
from enginekiln.fetch import snapshot

OMITTED = ".enginekiln-omitted.json"
_MAX_FILE_BYTES = 100 << 20  # GitHub takes no larger file.
_MAX_TREE_BYTES = 1 << 30
_UNTRACKED = ("--others", "--exclude-standard")
# How `git ls-files -t --stage` marks a submodule, and a file outside a sparse checkout.
_SUBMODULE_MODE, _SKIPPED_TAG = "160000", "S"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+(?:ext-.*\s+)*oid sha256:(\w{64})")


class Reason(str, Enum):
    """Why a path is left out."""

    HIDDEN = "hidden"  # And not tracked by git.
    SECRET = "secret"  # Named like one, and not tracked by git.
    LINK = "link"  # It leads outside the tree, or nowhere.
    SUBMODULE = "submodule"  # It is not checked out.
    SPARSE = "sparse"  # A sparse checkout lacks it.
    LFS = "lfs"  # Only Git LFS's pointer is there.
    LIBRARY = "library"
    LARGE = "large"


class Omission(NamedTuple):
    reason: Reason
    content: str = ""  # A file's sha256, a link's target or a submodule's commit.


class _Entry(NamedTuple):
    """A file or a folder of a tree."""

    path: Path
    is_tracked: bool = False
    absence: Omission | None = None  # Set if git tracks it, and has not checked it out.


def read_omissions(data: bytes) -> dict[str, Omission]:
    """Parse the member `OMITTED` of a packed tree."""

    def build(fields: document.Fields) -> dict[str, Omission]:
        return {name: Omission(Reason(why), content) for name, why, content in fields["omitted"]}

    return document.parse(data, OMITTED, build)


def pack(root: Path, out: Path) -> None:
    """Zip the files of a folder that git does not ignore, less those that it lists as omitted."""
    entries, broken = list(_entries(root)), list[Path]()
    files = snapshot.files_in(root, (entry.path for entry in entries), broken)
    absent = {entry.path: entry.absence for entry in entries if entry.absence}
    absent |= {link: Omission(Reason.LINK, os.readlink(link)) for link in broken}
    omitted = {str(path.relative_to(root)): omission for path, omission in absent.items()}
    tracked, real_root = _tracked(entries), root.resolve()
    for name, path in files.items():
        real = path.resolve()
        untracked = None if real in tracked else real.relative_to(real_root)
        if omission := _omission(path, name, untracked):
            omitted[name] = omission
    files = {name: path for name, path in files.items() if name not in omitted}
    _require_small(root, files)
    rows = [(name, each.reason.value, each.content) for name, each in sorted(omitted.items())]
    snapshot.write(out, {**files, OMITTED: document.render({"omitted": rows})})


def pack_unlisted(root: Path, out: Path) -> None:
    """Zip a folder with no list of omissions, which is the form that lanes of 0.2.0 pin."""
    entries = list(root.iterdir())
    if (root / ".git").exists():
        entries = [root / row for row in _ls_files(root, "--cached", *_UNTRACKED)]
    snapshot.write(out, snapshot.files_in(root, entries))


# A pin's hash tells which of these made its zip.
FORMS = (pack, pack_unlisted)


def tracked_files(folder: Path) -> set[Path]:
    """Return the real paths of the files that the repository around a folder tracks."""
    root = next((up for up in folder.resolve().parents if (up / ".git").exists()), None)
    return _tracked(_entries(root)) if root else set()


def _tracked(entries: Iterable[_Entry]) -> set[Path]:
    """Return the real paths of tracked files. A tracked link does not vouch for its target."""
    return {e.path.resolve() for e in entries if e.is_tracked and not e.path.is_symlink()}


def private_reason(name: str) -> Reason | None:
    """Say why an untracked file must stay out of a wheel, if it must."""
    *folders, file = name.split("/")
    if any(part.startswith(".") for part in (*folders, file)):
        return Reason.HIDDEN
    # A folder is a Python package, so it gets the narrower test of a module's name.
    is_secret = is_private(file) or any(is_private(f"{folder}.py") for folder in folders)
    return Reason.SECRET if is_secret else None


def _ls_files(root: Path, *options: str) -> list[str]:
    return list(filter(None, decode(git.output(root, "ls-files", "-z", *options)).split("\0")))


def _entries(root: Path) -> Iterator[_Entry]:
    """Yield each path that git does not ignore, also from submodules."""
    if not (root / ".git").exists():
        yield from map(_Entry, root.iterdir())
        return
    for row in _ls_files(root, "-t", "--stage"):
        details, name = row.split("\t", 1)
        (tag, mode, commit, _stage), path = details.split(), root / name
        if mode != _SUBMODULE_MODE:
            is_absent = tag == _SKIPPED_TAG and not os.path.lexists(path)
            yield _Entry(path, True, Omission(Reason.SPARSE) if is_absent else None)
        elif path.is_dir() and any(path.iterdir()):
            yield from _entries(path)
        else:
            yield _Entry(path, True, Omission(Reason.SUBMODULE, commit))
    for name in _ls_files(root, *_UNTRACKED):
        # git lists a repository within this one as a folder.
        yield from _entries(root / name) if name.endswith("/") else [_Entry(root / name)]


def _omission(path: Path, name: str, untracked: Path | None) -> Omission | None:
    """Say why a file is left out. If git does not track it, `untracked` is its real place."""
    reason = untracked and private_reason(name)
    if untracked and not reason and private_reason(str(untracked)):
        reason = Reason.SECRET  # A link to a private file.
    if name.endswith(".so") or ".so." in path.name:
        return Omission(reason or Reason.LIBRARY, sha256_of(path))
    if path.stat().st_size > _MAX_FILE_BYTES:
        return Omission(reason or Reason.LARGE)
    if reason:
        return Omission(reason, sha256_of(path))
    with path.open("rb") as file:
        pointer = _LFS_POINTER.match(file.read(1024))
    return Omission(Reason.LFS, pointer[1].decode()) if pointer else None


def _require_small(root: Path, files: Mapping[str, Path]) -> None:
    sizes = Counter[str]()
    for name, path in files.items():
        sizes[name.partition("/")[0]] += path.stat().st_size
    if sizes.total() > _MAX_TREE_BYTES:
        ((largest, size),) = sizes.most_common(1)
        raise InputError(
            f"{root} has {format_size(sizes.total())} of files, too much for a source tree. "
            f"{largest} has {format_size(size)}. Move that away, or have git ignore it."
        )
