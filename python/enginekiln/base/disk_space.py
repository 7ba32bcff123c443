"""Recognises a full disk, whether our own write or another program's ran into it."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder

_FULL = (errno.ENOSPC, errno.EDQUOT)
# How Python, C programs, Rust programs and git report it.
_MESSAGE = re.compile(
    r"(?m)^.*([:\]] (No space left on device|Disk quota exceeded)|Out of diskspace).*$"
)
_LEAST_FREE_BYTES = 1 << 20


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _FULL


def raise_if_full(messages: str, folder: Path | None) -> None:
    """Raise an OSError if a program that worked in `folder` has failed for lack of space.

    It is no `InputError`, which callers would take for a verdict on a patch or a requirement.
    """
    if line := _MESSAGE.search(messages):
        raise OSError(errno.ENOSPC, line[0].strip())
    # `git checkout` gives no cause when a write fails.
    if folder and "unable to " in messages and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


@contextmanager
def explained() -> Iterator[None]:
    """Turn any failure that a full disk has caused into an error that says so, and what to do."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and is_full_disk(error):
            place = error.filename2 or error.filename  # A copy names its source first.
            cause = f"{place}: {error.strerror}" if place else str(error.strerror)
        elif line := _MESSAGE.search(str(error)):
            cause = line[0].strip()
        else:
            raise
        temporary = "the temporary folder"
        with suppress(FileNotFoundError):  # Python finds none if it can write to none.
            temporary = tempfile.gettempdir()
        raise InputError(
            f"the disk is full: {cause}\n"
            "Free some space there, and run this again. Besides its output, enginekiln writes to "
            f"{temporary}, which TMPDIR moves, and to its cache {cache_folder()}, which "
            "ENGINEKILN_CACHE moves and `enginekiln cache prune` shrinks."
        ) from None
