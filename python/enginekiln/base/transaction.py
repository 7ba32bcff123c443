"""Changes several of a user's files as one step, even if the process is killed halfway.

Each folder first gets a journal with its files' new contents. The first folder is the leader: its
journal is written last and removed last. While that journal exists, the change counts as committed,
and the next command finishes it. A journal can change only the files in its own folder.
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

# The name is not hidden, so that a copy of the folder has the journal too.
JOURNAL = "enginekiln.unfinished"

T = TypeVar("T")
# The new content of each file, or None to remove it.
Writes = dict[Path, bytes | None]


class _Write(NamedTuple):
    name: str
    old_sha256: str | None
    text: str | None  # None removes the file.


class _Journal(NamedTuple):
    token: str  # The same in all journals of one change.
    folders: list[Path]  # The first is the leader.
    writes: list[_Write]


@contextmanager
def changing(*folders: Path) -> Iterator[bool]:
    """Lock the folders, finish any interrupted change to them, and yield whether there was one."""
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
    """Wait for a running change to the folder, or finish an interrupted one.

    Return whether an interrupted change was finished.
    """
    finished = False
    while journal := _read_journal(folder):
        leader = journal.folders[0]
        if not leader.is_dir():
            raise InputError(
                f"{folder} is a copy of a folder that an interrupted command has half changed. "
                "Run that command again, and then this one."
            )
        with exclusive_folder(folder, *filter(Path.is_dir, journal.folders)):
            if _read_journal(folder) != journal:
                continue
            if (committed := _read_journal(leader)) and committed.token == journal.token:
                note(f"finishing an interrupted change to {folder}")
                _finish(committed)
                finished = True
            (folder / JOURNAL).unlink(missing_ok=True)
    return finished


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """Call `read` until the folder did not change during the call, and return its result.

    This takes no lock, so a reader does not wait for a slow command.
    """
    while True:
        settle(folder)
        before = _inodes(folder)
        if (folder / JOURNAL).exists():
            continue
        try:
            result = read()
        except (InputError, OSError):
            if _inodes(folder) == before:
                raise
        else:
            if _inodes(folder) == before:
                return result


def write_all(files: Mapping[Path, bytes | None]) -> None:
    """Write all the files as one change. None removes a file."""
    writes: dict[Path, list[_Write]] = {}
    with changing(*(path.parent for path in files)), atomic.uninterrupted():
        for path, data in files.items():
            if (old := _sha256(_contents(path))) != _sha256(data):
                write = _Write(path.name, old, None if data is None else decode(data))
                writes.setdefault(path.parent.resolve(), []).append(write)
        if sum(map(len, writes.values())) <= 1:
            for folder, (write,) in writes.items():
                _write_durably(folder / write.name, write.text)
            return
        token, folders = os.urandom(8).hex(), list(writes)
        try:
            for folder in reversed(folders):
                paths = [os.path.relpath(other, folder) for other in folders]
                fields = {"token": token, "folders": paths, "writes": writes[folder]}
                _write_durably(folder / JOURNAL, decode(document.render(fields)))
        except OSError:
            for folder in folders:
                (folder / JOURNAL).unlink(missing_ok=True)
            raise
        _finish(_Journal(token, folders, []))


def _finish(committed: _Journal) -> None:
    """Apply the journals of a committed change, and remove them."""
    journals = {folder: _read_journal(folder) for folder in committed.folders}
    unfinished = {
        folder: j.writes for folder, j in journals.items() if j and j.token == committed.token
    }
    pending = {}
    for folder, writes in unfinished.items():
        for write in writes:
            found = _contents(path := folder / write.name)
            if found == (None if write.text is None else encode(write.text)):
                continue
            if found is not None and _sha256(found) != write.old_sha256:
                raise InputError(
                    f"{path} was edited after a command that changes it was interrupted. "
                    "Move it out of its folder, run the command again, and then redo your edit."
                )
            pending[path] = write.text
    for path, text in pending.items():
        _write_durably(path, text)
    for folder in reversed(unfinished):
        atomic.sweep(folder)
        (folder / JOURNAL).unlink()


def _read_journal(folder: Path) -> _Journal | None:
    def build(fields: document.Fields) -> _Journal:
        folders = [(folder / path).resolve() for path in fields["folders"]]
        writes = [_Write(*write) for write in fields["writes"]]
        if not folders or any("/" in write.name or write.name == JOURNAL for write in writes):
            raise ValueError("it names no folder, or a file that is not beside it")
        return _Journal(fields["token"], folders, writes)

    data = _contents(folder / JOURNAL)
    return None if data is None else document.parse(data, str(folder / JOURNAL), build)


def _write_durably(path: Path, text: str | None) -> None:
    """Write or remove a file and sync it, so that a power cut cannot reorder our steps."""
    if text is None:
        path.unlink(missing_ok=True)
    else:
        with atomic.replacing(path) as scratch, scratch.open("wb") as file:
            file.write(encode(text))
            file.flush()
            os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot sync a folder.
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


def _inodes(folder: Path) -> dict[str, int]:
    """Map each visible file to its inode, which changes when the file is replaced."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.inode() for entry in entries if entry.name[0] != "."}
    except (FileNotFoundError, NotADirectoryError):
        return {}
