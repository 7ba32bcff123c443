"""What the cache holds, and removing what is no longer needed."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, tool_folder, toolchains_folder
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.store import DOWNLOADS, stored_path
from enginekiln.lanes.lane import all_locks
from enginekiln.lanes.releases import derived_folder
from enginekiln.oci import blobs

# Nothing else in the folder is counted or removed: ENGINEKILN_CACHE may name a shared one.
PARTS = {
    "downloads": DOWNLOADS,
    "derived": "derived",
    "images": blobs.FOLDER,
    "prebuilt": "prebuilt",
    "recipes": "recipes",
    "releases": "releases",
    "tools": "tools",
    "actions": "actions",
}
# The others are small, took long to compile, or are bounded by Bazel.
_USUALLY_PRUNED = ("downloads", "derived", "images", "tools")


@contextmanager
def locked(alone: bool) -> Iterator[None]:
    """Every command shares the cache, but for the one that prunes it."""
    with ExitStack() as stack:
        with suppress(FileNotFoundError, PermissionError):
            folder = os.open(cache_folder(), os.O_RDONLY)
            stack.callback(os.close, folder)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                raise InputError(
                    f"another enginekiln command is using {cache_folder()}. Wait until it ends."
                ) from None
        yield


def size_of(path: Path) -> int:
    total = 0
    for file in (path, *(() if path.is_symlink() else path.rglob("*"))):
        with suppress(FileNotFoundError):
            total += 0 if file.is_dir() else file.lstat().st_size
    return total


def sizes() -> dict[str, int]:
    return {part: size_of(cache_folder() / folder) for part, folder in PARTS.items()}


def _needed() -> set[Path]:
    """By the lanes that can be named here, and by this enginekiln's tools."""
    toolchains = list(toolchains_folder().rglob("*.json"))
    pins = [pin for lane in all_locks() for pin in (*lane.release, *lane.runtime) if pin]
    pins += [pin for lock in toolchains for pin in read_lock(lock)]
    return {
        *(stored_path(pin.sha256).parent for pin in pins),
        *map(derived_folder, pins),
        *(derived_folder(*lane.release) for lane in all_locks()),
        *map(tool_folder, toolchains),
        cache_folder() / "tools/buildbox",
    }


def _running() -> set[Path]:
    """The folders of all running programs, such as Bazel's server and an executor's."""
    folders: set[Path] = set()
    for program in Path("/proc").glob("[0-9]*/exe"):
        with suppress(OSError):
            folders.update(program.readlink().parents)
    return folders


def prune(everything: bool, dry_run: bool) -> dict[str, int]:
    """The bytes that go, by part."""
    needed, running = set() if everything else _needed(), _running()
    freed = {}
    for part in PARTS if everything else _USUALLY_PRUNED:
        entries = sorted((cache_folder() / PARTS[part]).glob("*"))
        stays = [path for path in entries if path in needed or path.resolve() in running]
        # An entry's lock and record lie beside it.
        beside = tuple(f".{path.name}." for path in stays)
        goes = [path for path in entries if path not in stays and not path.name.startswith(beside)]
        freed[part] = sum(map(size_of, goes))
        for path in () if dry_run else goes:
            # Without its name first, so that no half of a tool is ever taken for the whole.
            gone = path.replace(path.with_name(f".{os.urandom(8).hex()}.pruned"))
            if gone.is_dir() and not gone.is_symlink():
                shutil.rmtree(gone)
            gone.unlink(missing_ok=True)
    return freed
