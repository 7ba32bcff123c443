"""Caches files and folders that are slow to make, and checks them for damage before each use."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.locking import exclusive
from enginekiln.base.reporting import warn

Fingerprint = Callable[[Path], str]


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
        return bool(recorded) and all(fingerprint(path / name) == was for name, was in recorded)
    return False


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
