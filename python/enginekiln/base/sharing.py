"""Puts a file of the cache into an output folder, where no write can reach the original."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from enginekiln.base.derived import size_and_mtime

_WRITE_PERMISSIONS = 0o222


def link_or_copy(source: Path, target: Path, earlier: Path | None = None) -> None:
    """Make the new file `target` a read-only hard link to `source`, or else a copy of it.

    `earlier` is given for a user's folder, and is where the last build put the file. There root
    gets a copy, because root can write to a read-only file. Bazel guards its own folders.
    """
    source = source.resolve()
    with suppress(OSError):  # The source may be on another file system, or another user's.
        if not earlier or os.geteuid():
            if (mode := source.stat().st_mode) & _WRITE_PERMISSIONS:
                source.chmod(mode & ~_WRITE_PERMISSIONS)
            os.link(source, target)
            return
    with suppress(OSError):
        if earlier and _is_unshared_copy(earlier, source):
            os.link(earlier, target)
            return
    shutil.copyfile(source, target)
    with suppress(OSError):  # The time only lets the next build keep this copy.
        os.utime(target, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))


def _is_unshared_copy(path: Path, source: Path) -> bool:
    is_unchanged = size_and_mtime(path) == size_and_mtime(source)
    return is_unchanged and path.lstat().st_nlink == 1 and not path.samefile(source)
