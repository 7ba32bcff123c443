"""Unpacks a lock's conda packages into one folder, for the tools that run outside Bazel."""

import os
import shutil
import sys
from pathlib import Path

from enginekiln import atomic
from enginekiln.fetch.store import exclusive, fetch_all, load_conda_libraries
from enginekiln.pin import read_lock


def unpack_lock(lock: Path, prefix: Path) -> None:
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
