"""Files and folders that are made once, kept in the cache, and verified before each use."""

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


def _content(path: Path) -> str:
    return os.readlink(path) if path.is_symlink() else sha256_of(path)


def size_and_mtime(path: Path) -> str:
    """Changes with every write. For gigabytes that each edit would otherwise read."""
    status = path.lstat()
    return f"{status.st_size} {status.st_mtime_ns}"


def _fingerprints(path: Path, fingerprint: Fingerprint) -> dict[str, str]:
    """Without bytecode, which a Python that runs from a folder writes anew."""
    files = (p for p in (path, *path.rglob("*")) if p.is_symlink() or p.is_file())
    return {str(p.relative_to(path)): fingerprint(p) for p in files if p.suffix != ".pyc"}


def _is_whole(path: Path, record: Path, fingerprint: Fingerprint) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        recorded = json.loads(record.read_bytes()).items()
        return bool(recorded) and all(fingerprint(path / name) == was for name, was in recorded)
    return False


def cached(path: Path, make: Callable[[Path], object], fingerprint: Fingerprint = _content) -> Path:
    """`make` writes the file or folder at the path that it is given."""
    record = path.with_name(f".{path.name}.sha256")
    with exclusive(path):
        if _is_whole(path, record, fingerprint):
            return path
        if path.exists() and record.exists():
            warn(f"{path} is damaged, so it is made again")
        with atomic.replacing(path) as scratch:
            make(scratch)
            if path.is_dir():
                shutil.rmtree(path)
            atomic.write_bytes(record, json.dumps(_fingerprints(scratch, fingerprint)).encode())
    return path
