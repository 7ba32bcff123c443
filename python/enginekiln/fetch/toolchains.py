"""Unpacks the locks of third_party/toolchains, for the tools that run outside Bazel."""

import multiprocessing
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path, project_folder, tool_folder
from enginekiln.base.reporting import say
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.fetch.store import fetch_all
from enginekiln.fetch.unpacking import unpack

Finish = Callable[[Path], None]
_verified: set[Path] = set()


def required_lock(name: str) -> Path:
    if not (lock := lock_path(name)).exists():
        raise InputError(
            f"enginekiln pins no {name} for {host.cpu()} machines. Run this on {host.DEFAULT_CPU}, "
            "which builds for every CPU. Or pin it in a checkout of enginekiln, with:\n"
            f"  python3 tools/relock.py {lock.relative_to(project_folder())}"
        )
    return lock


def installed(name: str, site: str = "", finish: Finish | None = None) -> Path:
    """A tool for this machine."""
    return unpacked(required_lock(name), site, finish)


def find_program(name: str) -> str | Path:
    """Return the pinned program of this name, or the one on PATH if this CPU has no pin for it."""
    if given := os.environ.get(f"ENGINEKILN_{name.upper()}"):  # Bazel's actions set this.
        return given
    on_path = None if lock_path(name).exists() else shutil.which(name)
    return on_path or installed(name) / "bin" / name


def unpacked(lock: Path, site: str = "", finish: Finish | None = None) -> Path:
    """The folder with a lock's conda packages and, in its subfolder `site`, the lock's wheels."""
    prefix = tool_folder(lock)

    def set_up(folder: Path) -> None:
        folder.mkdir()
        pins = read_lock(lock)
        if programs := [pin for pin in pins if pin.subdir]:
            say(f"Setting up {lock.stem} in {prefix}")
            # In a child, as rattler's threads sometimes crash a normal exit.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                child.submit(_extract, programs, folder).result()
        unpack(fetch_all(pin for pin in pins if not pin.subdir), folder / site)
        if finish:
            finish(folder)

    if prefix not in _verified:
        _verified.add(cached(prefix, set_up))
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
        if not script.is_symlink():
            _replace_in(script, r" (/lib/|/lib64/|/usr/lib64/)", r" =\1")
    # Where the oldest supported libstdc++ comes with its headers, only the library is wanted.
    for oldest in prefix.glob("*/lib/libstdc++.so.6.0.25"):
        oldest.replace(prefix / "lib/libstdc++.so.6")
        for link in oldest.parent.glob("libstdc++.so*"):
            link.unlink()
        for folder in (*prefix.glob("*/include/c++/8.*"), *prefix.glob("lib/gcc/*/8.*")):
            shutil.rmtree(folder)
    # From GCC 13 on, <iostream> leaves it to libstdc++ to set up cout, which older ones do not.
    for settings in prefix.glob("lib/gcc/*/*/include/c++/*/bits/c++config.h"):
        _replace_in(settings, r"(#define _GLIBCXX_USE_INIT_PRIORITY_ATTRIBUTE) 1", r"\1 0")


def _replace_in(path: Path, pattern: str, replacement: str) -> None:
    text = re.sub(pattern, replacement, path.read_text())
    path.unlink()  # It may be a hard link.
    path.write_text(text)
