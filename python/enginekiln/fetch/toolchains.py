"""Installs the tools that third_party/toolchains pins into the cache, for use outside Bazel."""

import multiprocessing
import os
import re
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from enginekiln.base.derived import cached
from enginekiln.base.folders import lock_path, required_lock, tool_folder
from enginekiln.base.reporting import say
from enginekiln.fetch import bootstrap
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.fetch.store import fetch_all
from enginekiln.fetch.unpacking import unpack

# Adjusts a freshly unpacked folder, before it is cached.
Finish = Callable[[Path], None]
_verified: set[Path] = set()


def installed(name: str, site: str = "") -> Path:
    """Install the named toolchain for this machine's CPU, and return its folder."""
    return unpacked(required_lock(name), site, relocate_gcc if name.startswith("gcc") else None)


def find_program(name: str) -> str | Path:
    """Return the pinned program of this name, or the one on PATH if this CPU has no pin for it."""
    if given := os.environ.get(f"ENGINEKILN_{name.upper()}"):  # Bazel's actions set this.
        return given
    on_path = None if lock_path(name).exists() else shutil.which(name)
    return on_path or installed(name) / "bin" / name


def unpacked(
    lock: Path, site: str = "", finish: Finish | None = None, also: Sequence[Pin] = ()
) -> Path:
    """Install a lock, and any pins `also`, and return the folder. Wheels go into its `site`."""
    prefix = tool_folder(lock)

    def set_up(folder: Path) -> None:
        folder.mkdir()
        pins = [*read_lock(lock), *also]
        if programs := [pin for pin in pins if pin.subdir]:
            say(f"Setting up {lock.stem} in {prefix}")
            # A child process unpacks them, because rattler's threads sometimes crash a normal exit.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                child.submit(_extract, programs, folder).result()
        unpack(fetch_all(pin for pin in pins if not pin.subdir), folder / site)
        if finish:
            finish(folder)

    if prefix not in _verified:
        _verified.add(cached(prefix, set_up))
    return prefix


def _extract(pins: list[Pin], folder: Path) -> None:
    bootstrap.load_libraries()
    from rattler import package_streaming  # noqa: PLC0415 - from the bootstrap lock

    for pin, archive in zip(pins, fetch_all(pins), strict=True):
        # rattler picks the format by the file's name.
        named = folder / pin.file
        os.symlink(archive, named)
        package_streaming.extract(named, folder)
        named.unlink()
        shutil.rmtree(folder / "info")


def relocate_gcc(prefix: Path) -> None:
    """Make conda's GCC work from any folder, and keep that folder out of what it links."""
    # The specs add conda's absolute build prefix as an rpath.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        specs.unlink()
    # These linker scripts name absolute paths, which `=` places inside the sysroot.
    for script in prefix.glob("*/sysroot/usr/lib64/lib[cm].so"):
        if not script.is_symlink():
            _replace_in(script, r" (/lib/|/lib64/|/usr/lib64/)", r" =\1")
    # We link against the oldest supported libstdc++, but must not compile with its headers.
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
