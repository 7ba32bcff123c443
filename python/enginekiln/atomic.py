"""Writes that either finish or leave nothing behind."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
