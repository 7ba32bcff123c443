"""Unpacks the locks of third_party/toolchains, for the tools that run outside Bazel."""

import multiprocessing
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from enginekiln.base.derived import kept
from enginekiln.base.folders import lock_path, tool_folder
from enginekiln.base.reporting import say
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.fetch.store import fetch_all
from enginekiln.fetch.unpacking import unpack

Finish = Callable[[Path], None]
_verified: set[Path] = set()


def installed(name: str, site: str = "", finish: Finish | None = None) -> Path:
    """The folder with a lock's conda packages and, in its subfolder `site`, the lock's wheels."""

    def set_up(folder: Path) -> None:
        folder.mkdir()
        pins = read_lock(lock_path(name))
        if programs := [pin for pin in pins if pin.subdir]:
            say(f"Setting up {name} in {tool_folder(name)}")
            # In a child, as rattler's threads sometimes crash a normal exit.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                child.submit(_extract, programs, folder).result()
        unpack(fetch_all(pin for pin in pins if not pin.subdir), folder / site)
        if finish:
            finish(folder)

    if (prefix := tool_folder(name)) not in _verified:
        _verified.add(kept(prefix, set_up))
    return prefix


def _extract(pins: list[Pin], folder: Path) -> None:
    load_conda_libraries()
    from rattler import package_streaming  # noqa: PLC0415 - fetched on first use

    for pin, archive in zip(pins, fetch_all(pins), strict=True):
        # rattler picks the format by the file's name.
        named = folder / pin.file
        os.symlink(archive, named)
        package_streaming.extract(named, folder)
        named.unlink()
        shutil.rmtree(folder / "info")


def load_conda_libraries() -> None:
    """Make rattler (the channel's default address, unpacking) and a YAML parser importable."""
    if (folder := os.fspath(installed("bootstrap"))) not in sys.path:
        sys.path.insert(0, folder)


def relocate_gcc(prefix: Path) -> None:
    """Make conda's GCC work from any folder, and keep that folder out of what it links."""
    # The specs add conda's absolute build prefix as an rpath.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    # These linker scripts name absolute paths, which `=` places inside the sysroot.
    for script in prefix.glob("*/sysroot/usr/lib64/lib[cm].so"):
        text = re.sub(r" (/lib64/|/usr/lib64/)", r" =\1", script.read_text())
        script.unlink()
        script.write_text(text)
