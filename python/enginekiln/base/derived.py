"""Caches files and folders that are slow to make, and checks them for damage before each use."""

import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive
from enginekiln.base.reporting import warn

Fingerprint = Callable[[Path], str]
_MANY_FILES = 100
_CLOCK_TICK_NS = 2 * 10**9


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


@functools.cache
def code_digest() -> str:
    """Hash enginekiln's own code, so that a cache key changes whenever that code does."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def content_hash(path: Path) -> str:
    return os.readlink(path) if path.is_symlink() else sha256_of(path)


def size_and_mtime(path: Path) -> str:
    """Return a fingerprint that is cheaper than a hash, for files of several gigabytes."""
    status = path.lstat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _fingerprints(path: Path, fingerprint: Fingerprint) -> dict[str, str]:
    """Fingerprint each file at or below `path`, except bytecode, which Python rewrites."""
    files = (p for p in (path, *path.rglob("*")) if p.is_symlink() or p.is_file())
    return {str(p.relative_to(path)): fingerprint(p) for p in files if p.suffix != ".pyc"}


def _record_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def is_cached(path: Path, fingerprint: Fingerprint) -> bool:
    """Say whether `cached` has made this file or folder, and it has not changed since."""
    with suppress(OSError, ValueError, AttributeError):
        recorded = json.loads(_record_of(path).read_bytes()).items()
        # Hashing the compilers takes seconds, so it is skipped while no file's status changes.
        stamp, status = path.with_name(f".{path.name}.verified"), ""
        if len(recorded) >= _MANY_FILES:
            status = _status([_record_of(path), *(f"{path}/{name}" for name, _ in recorded)])
        if status and stamp.exists() and stamp.read_text() == status:
            return True
        if not (recorded and all(fingerprint(path / name) == was for name, was in recorded)):
            return False
        with suppress(OSError, InputError):  # The cache may be read-only.
            if status:
                atomic.write_bytes(stamp, status.encode())
        return True
    return False


def _status(files: list[Path | str]) -> str:
    """Hash what any write to the files would change, or return "" if one was written just now.

    A second write within one tick of the file system's clock would leave the status as it is.
    """
    found = [(each.st_ctime_ns, each.st_ino, each.st_size) for each in map(os.lstat, files)]
    is_settled = max(found)[0] < time.time_ns() - _CLOCK_TICK_NS
    return hashlib.sha256(repr(found).encode()).hexdigest() if is_settled else ""


def cached(
    path: Path, make: Callable[[Path], object], fingerprint: Fingerprint = content_hash
) -> Path:
    """Return `path`, after making it if it is missing or damaged.

    `make` must write the file or folder at the scratch path that it is given. A hidden file beside
    `path` records the fingerprints.
    """
    record = _record_of(path)
    with exclusive(path):
        if is_cached(path, fingerprint):
            return path
        if path.exists() and record.exists():
            warn(f"{path} is damaged, so it is made again")
        with atomic.replacing(path) as scratch:
            make(scratch)
            if path.is_dir():
                shutil.rmtree(path)
            atomic.write_bytes(record, json.dumps(_fingerprints(scratch, fingerprint)).encode())
    return path
