"""Repacks an sdist as a zip file, from which a patch's few files are read in a millisecond."""

import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.engines.source import SDIST_PIN
from enginekiln.wheels.archive import Member, check_limits, check_name, write_archive


def index_sdist(sdist: Path, out: Path) -> None:
    """Write the sdist's files to `out`, without their top folder, and record its name and hash."""
    try:
        write_archive(out, _members(sdist))
    except (tarfile.TarError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{sdist} is damaged: {error}. Download it again.") from None


def _members(sdist: Path) -> Iterator[Member]:
    yield Member.compress(SDIST_PIN, f"{sdist.name} {sha256_of(sdist)}".encode())
    total = 0
    with tarfile.open(sdist, "r|*") as tar:
        for count, entry in enumerate(tar, 1):
            total += entry.size
            check_limits(sdist, count, entry.size, total)
            check_name(sdist, entry.name.removeprefix("./"))
            path = entry.name.removeprefix("./").partition("/")[2]
            content = tar.extractfile(entry) if entry.isfile() and path else None
            if content:
                yield Member.compress(path, content.read(), bool(entry.mode & 0o100), level=1)
