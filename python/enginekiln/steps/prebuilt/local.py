"""Builds the modules without Bazel, through the same steps and to the same bytes."""

import subprocess
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, required_lock
from enginekiln.base.text import decode
from enginekiln.engines import embedded
from enginekiln.engines.engine import Seed
from enginekiln.fetch import unpacking
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import Arch, format_archs
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import base_wheel, named_file
from enginekiln.steps import compiler
from enginekiln.steps.local_compiles import Task, compiled, kept_for, run_all
from enginekiln.steps.overlay import Overlay
from enginekiln.steps.prebuilt.choice import Modules, file_stem, generators_of, tool_pins
from enginekiln.steps.prebuilt.recipes import HEADERS, INDEX, Recipe, read_index, write_recipes
from enginekiln.wheels.wheel import Wheel


def built_modules(
    lane: Lane, package: Wheel, overlay: Overlay, modules: Modules, *archs: Arch
) -> tuple[dict[str, Recipe], dict[str, Path]]:
    """Each module's recipe and library."""
    with atomic.scratch_beside(cache_folder() / "prebuilt/recipes") as folder:
        tools = list(map(named_file, [*tool_pins(lane), *read_lock(required_lock("ninja"))]))
        write_recipes(package, overlay, tools, modules, lane.target.on(*archs), folder)
        is_wide = generators_of(package.name.distribution).has_many_sources
        width = compiler.PARALLEL_COMPILES if is_wide else 1

        def task(name: str) -> Task:
            recipe, doing = (
                folder / f"{file_stem(name)}.zip",
                f"Compiling {name} for {format_archs(archs)}",
            )
            make = partial(compiled, recipe, [folder / HEADERS], lane.target, doing)
            return Task(make, 2 * width, width)

        libraries = run_all(list(map(task, modules.names)), f"Compiling for {format_archs(archs)}")
        return read_index(folder / INDEX), dict(zip(modules.names, libraries, strict=True))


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
    return kept_for(inputs, ".json", f"Inspecting the models of {lane.release}", ask)
