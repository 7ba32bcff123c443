"""Repacks an sdist as a zip file, from which a patch's few files are read in a millisecond."""

import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.engines.external import EXTERNALS
from enginekiln.engines.source import SDIST_PIN
from enginekiln.fetch.source_tree import OMITTED
from enginekiln.wheels.archive import Archive, Member, check_limits, check_name, write_archive


def index_sdist(
    sdist: Path, out: Path, externals: Mapping[str, Path] = {}, folders: Sequence[str] = ()
) -> None:
    """Write the sdist's files to `out`, without their top folder, and record its name and hash.

    For a nightly, the zip of a commit takes the sdist's place. `externals` has the zips of other
    repositories, by name. With `folders`, the sources are that part of the commit.
    """
    pin = Member.compress(SDIST_PIN, f"{sdist.name} {sha256_of(sdist)}".encode())
    members = _of_commit(sdist) if sdist.suffix == ".zip" else _members(sdist)
    members = _of_folders(sdist, folders) if folders else members
    try:
        write_archive(out, chain([pin], members, external_members(externals)))
    except (tarfile.TarError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"{sdist} is damaged: {error}. Download it again.") from None


def external_members(externals: Mapping[str, Path]) -> Iterator[Member]:
    """Yield the native sources of other repositories, each in a folder of its name."""
    for external in (each for each in EXTERNALS if each.name in externals):
        for member in _of_commit(externals[external.name], external.parts):
            yield member._replace(name=external.folder + member.name)


def _of_folders(tree: Path, folders: Sequence[str]) -> Iterator[Member]:
    """Yield the files in a commit's folders, less the Python package, which the wheel has."""
    for folder in folders:
        for member in _of_commit(tree, (folder,)):
            if not (name := member.name.removeprefix(folder)).startswith("python/"):
                yield member._replace(name=name)


def _of_commit(tree: Path, parts: tuple[str, ...] = ("",)) -> Iterator[Member]:
    with Archive(tree) as archive:
        for name in (name for name in archive.names if name.startswith(parts) and name != OMITTED):
            yield Member.compress(name, archive.read(name), archive.is_executable(name), level=1)


def _members(sdist: Path) -> Iterator[Member]:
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
