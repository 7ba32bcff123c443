"""Locks files and folders, so that two commands do not change them at the same time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say

# The descriptor of each folder that this process has locked, by its device and inode.
_locked_folders: dict[tuple[int, int], int] = {}


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other processes from making `path` at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def exclusive_folder(*folders: Path) -> Iterator[None]:
    """Keep other processes from changing a user's folders.

    The lock is on the folder itself, so it leaves no file, and holds for every path, cache and
    container by which the folder is reached. A missing folder is made, and removed if left empty.
    """
    order = list(folders)
    while True:
        # Wait only for the first folder, because waiting while holding a lock could deadlock.
        # If another folder is busy, release them all, and start again with that one.
        with ExitStack() as locks:
            tries = ((f, locks.enter_context(_locked(f, wait=n == 0))) for n, f in enumerate(order))
            busy = next((folder for folder, is_locked in tries if not is_locked), None)
            if busy is None:
                yield
                return
        order.insert(0, order.pop(order.index(busy)))


def held_descriptors() -> list[int]:
    """Return the descriptors of our folder locks, for a child process to inherit.

    The folders then stay locked while the child works, even if this process is killed.
    """
    return list(_locked_folders.values())


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Try to lock one folder, and yield whether that worked. A process may lock it twice."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name a folder, or move that file away.")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            undo.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            key = status.st_dev, status.st_ino
            # The process that we waited for may have removed the folder.
            is_locked = key in _locked_folders or (
                _acquire(descriptor, folder, wait) and os.path.samestat(status, folder.stat())
            )
        except FileNotFoundError:
            is_locked = False
        if is_locked and key not in _locked_folders:
            _locked_folders[key] = descriptor
            undo.callback(_locked_folders.pop, key)
            undo.callback(_remove_if_empty, missing)
        yield is_locked


def _acquire(descriptor: int, folder: Path, wait: bool) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    if wait:
        say(f"Waiting for another command that changes {folder}")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return wait


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
