"""Unpacks a lock's conda packages into one folder, for the tools that run outside Bazel."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from enginekiln import atomic
from enginekiln.fetch.store import exclusive, fetch_all, load_conda_libraries
from enginekiln.pin import read_lock


def unpack_lock(lock: Path, prefix: Path, finish: Callable[[Path], None] | None = None) -> None:
    pins = [pin for pin in read_lock(lock) if pin.subdir]
    with exclusive(prefix):
        if prefix.is_dir():
            return
        print(f"Setting up {lock.stem} in {prefix}", file=sys.stderr)
        load_conda_libraries()
        from rattler import package_streaming  # noqa: PLC0415 - fetched on first use

        archives = fetch_all(pins)
        with atomic.replacing(prefix) as scratch:
            scratch.mkdir()
            for pin, archive in zip(pins, archives, strict=True):
                # rattler picks the format by the file's name.
                named = scratch / pin.file
                os.symlink(archive.resolve(), named)
                package_streaming.extract(named, scratch)
                named.unlink()
                shutil.rmtree(scratch / "info")
            if finish:
                finish(scratch)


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
