"""Builds the modules without Bazel, through the same steps and to the same bytes."""

import hashlib
import os
import subprocess
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from enginekiln.base import atomic, reporting
from enginekiln.base.derived import kept, sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.text import decode
from enginekiln.build.overlay import Overlay
from enginekiln.build.prebuilt import compiler
from enginekiln.build.prebuilt.choice import Modules, file_stem, generators_of, tool_pins
from enginekiln.build.prebuilt.recipes import HEADERS, INDEX, Recipe, read_index, write_recipes
from enginekiln.engines import embedded
from enginekiln.engines.engine import Seed
from enginekiln.fetch import unpacking
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.toolchains import installed, relocate_gcc, required_lock
from enginekiln.gpu.arch import Arch, spelled
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import base_wheel, named_file
from enginekiln.wheels.wheel import Wheel

_SETTING_UP = threading.Lock()


def _kept(inputs: Iterable[str], suffix: str, doing: str, make: Callable[[Path], None]) -> Path:
    """A file that is made once for these inputs' hashes."""
    key = hashlib.sha256("".join(inputs).encode()).hexdigest()[:32]

    def announce_and_make(out: Path) -> None:
        reporting.say(doing)
        make(out)

    return kept(cache_folder() / "prebuilt" / f"{key}{suffix}", announce_and_make)


def built_modules(
    lane: Lane, package: Wheel, overlay: Overlay, modules: Modules, *archs: Arch
) -> tuple[dict[str, Recipe], dict[str, Path]]:
    """Each module's recipe and library."""
    with atomic.scratch_beside(cache_folder() / "prebuilt/recipes") as folder:
        tools = list(map(named_file, [*tool_pins(lane), *read_lock(required_lock("ninja"))]))
        write_recipes(package, overlay, tools, modules, lane.target.on(*archs), folder)
        assert lane.target.toolchain
        gcc = lane.target.toolchain.lock
        shared = [*map(required_lock, ("cuda", gcc)), Path(compiler.__file__), folder / HEADERS]
        hashes = list(map(sha256_of, shared))

        def library(name: str) -> Path:
            recipe = folder / f"{file_stem(name)}.zip"
            make = partial(_compile, gcc, recipe, folder / HEADERS)
            doing = f"Compiling {name} for {spelled(archs)}"
            return _kept([*hashes, sha256_of(recipe)], ".so", doing, make)

        is_wide = generators_of(package.name.distribution).has_many_sources
        width = compiler.PARALLEL_COMPILES if is_wide else 1
        pool = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // width, 1))
        try:
            libraries, label = {}, f"Compiling for {spelled(archs)}"
            with reporting.display.progress(label, len(modules.names), "modules") as advance:
                for name, path in zip(modules.names, pool.map(library, modules.names), strict=True):
                    libraries[name] = path
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)
        return read_index(folder / INDEX), libraries


def _compile(lock: str, recipe: Path, headers: Path, out: Path) -> None:
    with _SETTING_UP:
        cuda, gcc = installed("cuda") / "nvidia/cu13", installed(lock, finish=relocate_gcc)
    try:
        compiler.compile_module(recipe, headers, cuda, gcc, out)
    except compiler.CompileError as error:
        raise InputError(str(error)) from None


def collected(seed: Seed, lane: Lane) -> Path:
    """It depends on the release and its lock, and on no patch."""
    script = embedded.path(seed.collector)

    def ask(out: Path) -> None:
        python = installed("python") / "bin/python3.12"
        command: list[str | Path] = [python, "-ISB", "-Wignore", script, unpacking.__file__, out]
        command += [base_wheel(lane.release), *map(named_file, lane.runtime)]
        done = subprocess.run(command, capture_output=True, check=False)
        if done.returncode:
            raise InputError(decode(done.stderr).rpartition("error: ")[2].strip())

    inputs = [sha256_of(script), *lane.release.hashes, *(pin.sha256 for pin in lane.runtime)]
    return _kept(inputs, ".json", f"Inspecting the models of {lane.release}", ask)
