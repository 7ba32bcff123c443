"""Builds the modules without Bazel, through the same steps and to the same bytes."""

import hashlib
import sys
from pathlib import Path

from enginekiln import atomic
from enginekiln.arch import Arch
from enginekiln.errors import InputError
from enginekiln.fetch.conda_prefix import relocate_gcc, unpack_lock
from enginekiln.fetch.store import exclusive, folder_for, unpacked_wheels
from enginekiln.folders import cache_folder, project_folder
from enginekiln.lane import Lane
from enginekiln.overlay import Overlay
from enginekiln.pin import read_lock, sha256_of
from enginekiln.prebuilt import compiler
from enginekiln.prebuilt.choice import Modules, file_stem, tool_pins
from enginekiln.prebuilt.recipes import HEADERS, INDEX, Recipe, read_index, write_recipes
from enginekiln.releases import named_file
from enginekiln.wheel import Wheel


def built_modules(
    lane: Lane, package: Wheel, overlay: Overlay, modules: Modules, arch: Arch
) -> tuple[dict[str, Recipe], dict[str, Path]]:
    """Each module's recipe and library. A library is kept for as long as its inputs are."""
    locks = [project_folder() / f"third_party/toolchains/{name}.json" for name in ("cuda", "gcc")]
    with atomic.scratch_beside(cache_folder() / "modules/recipes") as folder:
        tools = list(map(named_file, tool_pins(lane)))
        write_recipes(package, overlay, tools, modules, arch, folder)
        shared = "".join(map(sha256_of, (*locks, Path(compiler.__file__), folder / HEADERS)))
        libraries = {}
        for name in modules.names:
            recipe = folder / f"{file_stem(name)}.zip"
            key = hashlib.sha256(f"{shared}{sha256_of(recipe)}".encode()).hexdigest()[:32]
            libraries[name] = library = cache_folder() / "modules" / f"{key}.so"
            with exclusive(library):
                if not library.exists():
                    print(f"Compiling {name} for {arch}", file=sys.stderr)
                    _compile(recipe, folder / HEADERS, locks[1], library)
        return read_index(folder / INDEX), libraries


def _compile(recipe: Path, headers: Path, gcc_lock: Path, library: Path) -> None:
    cuda = unpacked_wheels("cuda") / "nvidia/cu13"
    gcc = folder_for("gcc", read_lock(gcc_lock))
    unpack_lock(gcc_lock, gcc, relocate_gcc)
    try:
        with atomic.replacing(library) as scratch:
            compiler.compile_module(recipe, headers, cuda, gcc, scratch)
    except compiler.CompileError as error:
        raise InputError(str(error)) from None
