"""Measures the cache, and removes what is no longer needed, for `enginekiln cache`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, tool_folder, toolchains_folder
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.fetch.store import DOWNLOADS, stored_path
from enginekiln.lanes.lane import Lane, all_locks
from enginekiln.lanes.releases import derived_folder
from enginekiln.oci import blobs

# Each section's folder. Nothing else is counted or removed, because ENGINEKILN_CACHE may name a
# folder that the user shares with other programs.
_SECTIONS = {
    "downloads": DOWNLOADS,
    "derived": "derived",
    "environments": "environments",
    "images": blobs.FOLDER,
    "prebuilt": "prebuilt",
    "cmake": "cmake",
    "records": "records",
    "releases": "releases",
    "tools": "tools",
    "actions": "actions",
}
# The others are small, took long to compile, or are bounded by Bazel.
_USUALLY_PRUNED = ("downloads", "derived", "environments", "images", "tools")


@contextmanager
def locked(alone: bool) -> Iterator[None]:
    """Lock the cache while a command runs. Commands share the lock, unless one must be `alone`."""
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
    """Return the size in bytes of each section of the cache."""
    return {section: size_of(cache_folder() / folder) for section, folder in _SECTIONS.items()}


def _toolchain_locks() -> list[Path]:
    return list(toolchains_folder().rglob("*.json"))


def _pins_of(lanes: list[Lane], toolchains: list[Path]) -> list[Pin]:
    pins = [pin for lane in lanes for pin in lane.pins]
    return pins + [pin for lock in toolchains for pin in read_lock(lock)]


def known_pins() -> list[Pin]:
    """List the pins of the built-in lanes, the workspace's lanes and our tools."""
    return _pins_of(all_locks(), _toolchain_locks())


def _needed() -> set[Path]:
    """Return the entries that the built-in lanes, the workspace's lanes and our tools need."""
    lanes, toolchains = all_locks(), _toolchain_locks()
    pins = _pins_of(lanes, toolchains)
    return {
        *(stored_path(pin.sha256).parent for pin in pins),
        *map(derived_folder, pins),
        *(derived_folder(*lane.release.pins) for lane in lanes),
        *map(tool_folder, toolchains),
        cache_folder() / "tools/buildbox",
    }


def _running_folders() -> set[Path]:
    """Return the folders that hold a running program, such as Bazel's server."""
    folders: set[Path] = set()
    for program in Path("/proc").glob("[0-9]*/exe"):
        with suppress(OSError):
            folders.update(program.readlink().parents)
    return folders


def prune(everything: bool, dry_run: bool) -> dict[str, int]:
    """Remove unneeded entries, or all that are not running. Return the bytes freed by section."""
    needed, running = set() if everything else _needed(), _running_folders()
    freed = {}
    for section in _SECTIONS if everything else _USUALLY_PRUNED:
        entries = sorted((cache_folder() / _SECTIONS[section]).glob("*"))
        retained = [path for path in entries if path in needed or path.resolve() in running]
        # Hidden files beside an entry hold its lock and its fingerprints.
        sidecars = tuple(f".{path.name}." for path in retained)
        unneeded = [
            path for path in entries if path not in retained and not path.name.startswith(sidecars)
        ]
        freed[section] = sum(map(size_of, unneeded))
        for path in () if dry_run else unneeded:
            # Rename it first, so that a half-removed tool is never taken for a whole one.
            atomic.remove(path.replace(path.with_name(f".{os.urandom(8).hex()}.pruned")))
    return freed
