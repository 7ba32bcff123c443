"""Keeps processes out of each other's way."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from enginekiln.base.folders import cache_folder


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Keep other processes from making `path` at the same time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def exclusive_folder(folder: Path) -> Iterator[None]:
    """Keep other processes from changing a user's folder, and leave no lock file in it."""
    name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
    with exclusive(cache_folder() / "locks" / name):
        yield
