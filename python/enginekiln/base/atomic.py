"""Writes files and folders atomically: a write either finishes or leaves nothing behind."""

import fcntl
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginekiln.base.disk_space import is_full_disk

# While a process writes `.x.1234abcd.part`, it holds a lock on its claim, `.x.1234abcd.live`.
# The lock ends with the process, so a claim that can be locked is abandoned.
_CLAIMS = f".*.{'[0-9a-f]' * 8}.live"


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yield an unused path in `target`'s folder, and afterwards remove whatever is there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    sweep(target.parent)
    while True:
        scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
        with scratch.with_suffix(".live").open("xb") as claim:
            with suppress(OSError):  # A file system without locks is never swept either.
                fcntl.flock(claim, fcntl.LOCK_EX)
            if not os.path.exists(claim.name):  # Another process swept it before we locked it.
                continue
            try:
                yield scratch
            except OSError as error:
                if is_full_disk(error):  # A failed write names no file.
                    error.filename = error.filename or str(target.parent)
                raise
            finally:
                _remove(scratch)
            return


def sweep(folder: Path) -> None:
    """Remove the scratch files that killed processes left in a folder."""
    for path in folder.glob(_CLAIMS):
        with suppress(OSError), path.open("r+b") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path.with_suffix(".part"))


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _remove(scratch: Path) -> None:
    remove(scratch)
    scratch.with_suffix(".live").unlink(missing_ok=True)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `target` if the block succeeds."""
    with scratch_beside(target) as scratch:
        yield scratch
        scratch.replace(target)


def write_bytes(target: Path, data: bytes) -> None:
    with replacing(target) as scratch:
        scratch.write_bytes(data)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C and other signals that end the process until the block ends."""
    held = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
