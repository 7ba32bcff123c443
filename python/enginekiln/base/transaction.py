"""Changes several of a user's files as one, wherever the process is killed.

Each folder first gets a journal of its own files' new contents. That of the first folder, the
leader, is written last and removed last: while it exists, the change counts as made, and whoever
comes next finishes it. A journal can change only the files beside it.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from enginekiln.base import atomic, document
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive_folder
from enginekiln.base.reporting import note
from enginekiln.base.text import decode, encode

# Not hidden, so that it goes along when the folder is copied, as Bazel does.
JOURNAL = "enginekiln.unfinished"

T = TypeVar("T")
Writes = dict[Path, bytes | None]


class _Write(NamedTuple):
    name: str
    old_sha256: str | None
    text: str | None  # None removes the file.


class _Journal(NamedTuple):
    token: str
    folders: list[Path]  # The leader's first.
    writes: list[_Write]


@contextmanager
def changing(*folders: Path) -> Iterator[bool]:
    """Lock the folders, and finish any interrupted change to them. Yields whether there was one."""
    resumed = False
    while True:
        with exclusive_folder(*folders):
            if not any((folder / JOURNAL).exists() for folder in folders):
                for folder in folders:
                    atomic.sweep(folder)
                yield resumed
                return
        for folder in folders:
            resumed |= settle(folder)


def settle(folder: Path) -> bool:
    """Wait for a change that is under way, or finish one that was interrupted, and then say so."""
    finished = False
    while journal := _read(folder):
        leader = journal.folders[0]
        if not leader.is_dir():
            raise InputError(
                f"{folder} is a copy of a folder that an interrupted command has half changed. "
                "Run that command again, and then this one."
            )
        with exclusive_folder(folder, *filter(Path.is_dir, journal.folders)):
            if _read(folder) != journal:
                continue
            if (decision := _read(leader)) and decision.token == journal.token:
                note(f"finishing an interrupted change to {folder}")
                _finish(decision)
                finished = True
            (folder / JOURNAL).unlink(missing_ok=True)
    return finished


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """What `read` gives between two changes to the folder. It does not wait for a slow command."""
    while True:
        settle(folder)
        before = _listing(folder)
        if (folder / JOURNAL).exists():
            continue
        try:
            result = read()
        except (InputError, OSError):
            if _listing(folder) == before:
                raise
        else:
            if _listing(folder) == before:
                return result


def write_all(files: Mapping[Path, bytes | None]) -> None:
    """Write or, for None, remove every file. The folder of the first one leads."""
    writes: dict[Path, list[_Write]] = {}
    with changing(*(path.parent for path in files)), atomic.uninterrupted():
        for path, data in files.items():
            if (old := _sha256(_contents(path))) != _sha256(data):
                write = _Write(path.name, old, None if data is None else decode(data))
                writes.setdefault(path.parent.resolve(), []).append(write)
        if sum(map(len, writes.values())) <= 1:
            for folder, (write,) in writes.items():
                _put(folder / write.name, write.text)
            return
        token, folders = os.urandom(8).hex(), list(writes)
        try:
            for folder in reversed(folders):
                paths = [os.path.relpath(other, folder) for other in folders]
                fields = {"token": token, "folders": paths, "writes": writes[folder]}
                _put(folder / JOURNAL, decode(document.render(fields)))
        except OSError:
            for folder in folders:
                (folder / JOURNAL).unlink(missing_ok=True)
            raise
        _finish(_Journal(token, folders, []))


def _finish(decision: _Journal) -> None:
    journals = {folder: _read(folder) for folder in decision.folders}
    own = {folder: j.writes for folder, j in journals.items() if j and j.token == decision.token}
    todo = {}
    for folder, writes in own.items():
        for name, old_sha256, text in writes:
            found, new = _contents(folder / name), None if text is None else encode(text)
            if found == new:
                continue
            if found is not None and _sha256(found) != old_sha256:
                raise InputError(
                    f"{folder / name} was edited after a command that changes it was interrupted. "
                    "Move it out of its folder, run the command again, and then redo your edit."
                )
            todo[folder / name] = text
    for path, text in todo.items():
        _put(path, text)
    for folder in reversed(own):
        atomic.sweep(folder)
        (folder / JOURNAL).unlink()


def _read(folder: Path) -> _Journal | None:
    def build(fields: document.Fields) -> _Journal:
        folders = [(folder / path).resolve() for path in fields["folders"]]
        writes = [_Write(*write) for write in fields["writes"]]
        if not folders or any("/" in write.name or write.name == JOURNAL for write in writes):
            raise ValueError("it names no folder, or a file that is not beside it")
        return _Journal(fields["token"], folders, writes)

    data = _contents(folder / JOURNAL)
    return None if data is None else document.parse(data, str(folder / JOURNAL), build)


def _put(path: Path, text: str | None) -> None:
    """On the disk when it returns, so that the order of the steps outlasts a power cut."""
    if text is None:
        path.unlink(missing_ok=True)
    else:
        with atomic.replacing(path) as scratch, scratch.open("wb") as file:
            file.write(encode(text))
            file.flush()
            os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot.
            os.fsync(folder)
    finally:
        os.close(folder)


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _sha256(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


def _listing(folder: Path) -> dict[str, int]:
    """A file that is replaced gets another inode."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.inode() for entry in entries if entry.name[0] != "."}
    except (FileNotFoundError, NotADirectoryError):
        return {}
