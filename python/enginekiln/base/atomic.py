"""Writes that either finish or leave nothing behind."""

import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Yield an unused path on `target`'s file system, and remove what is left there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{target.name}.{os.urandom(4).hex()}.part")
    try:
        yield scratch
    finally:
        if scratch.is_dir() and not scratch.is_symlink():
            shutil.rmtree(scratch)
        scratch.unlink(missing_ok=True)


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
    """Hold back Ctrl-C and its like until the block ends."""
    held = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def write_all(files: Mapping[Path, bytes | None]) -> None:
    """Write or, for None, remove every file. After a failure, all are as they were."""
    with ExitStack() as scratches:
        written = {}
        for path, data in files.items():
            if data is not None:
                written[path] = scratches.enter_context(scratch_beside(path))
                written[path].write_bytes(data)
        with uninterrupted(), ExitStack() as undo:
            for path in files:
                if path.exists():
                    old = scratches.enter_context(scratch_beside(path))
                    shutil.copy2(path, old, follow_symlinks=False)
                    undo.callback(old.replace, path)
                else:
                    undo.callback(path.unlink, missing_ok=True)
                if path in written:
                    written[path].replace(path)
                else:
                    path.unlink(missing_ok=True)
            undo.pop_all()
