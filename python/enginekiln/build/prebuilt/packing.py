"""Puts what was built beforehand where its package looks for it."""

import json
from collections.abc import Mapping
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.build.audit import compiled_findings
from enginekiln.build.prebuilt.recipes import LOOKUP, Recipe
from enginekiln.engines import embedded
from enginekiln.gpu.arch import Arch
from enginekiln.wheels.wheel import Recorded, WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: {0.distribution}
Version: {0.version}
Summary: What the engine would work out at start-up
"""


def flashinfer_files(
    recipes: Mapping[str, Recipe], libraries: Mapping[str, Path]
) -> dict[str, Recorded | None]:
    """They go into FlashInfer's own wheel, so that they never outlive their sources."""
    return {
        recipe.library: Recorded.compress(recipe.library, libraries[name].read_bytes(), True)
        for name, recipe in recipes.items()
        if recipe.library
    }


def sglang_wheel_name(version: str) -> str:
    return f"sglang_prebuilt-{version}-py3-none-manylinux_2_28_x86_64.whl"


def write_sglang_wheel(
    recipes: Mapping[str, Recipe], libraries: Mapping[str, Path], arch: Arch, path: Path
) -> None:
    """A wheel of its own, so that an edit to SGLang's wheel waits for none of this."""
    built = {name: recipe for name, recipe in recipes.items() if recipe.library}
    files = {recipe.library: libraries[name].read_bytes() for name, recipe in built.items()}
    for name, data in files.items():
        for finding in compiled_findings(name, data, arch):
            raise InputError(f"{path.name} fails its audit: {finding}.")
    index = {
        recipe.key: {"library": Path(recipe.library).name, "sources": recipe.sources}
        for recipe in built.values()
    }
    _write(path, LOOKUP, json.dumps(index).encode(), files)


def write_vllm_wheel(index: Path, path: Path) -> None:
    _write(path, embedded.path("vllm_seed"), index.read_bytes(), {})


def _write(path: Path, init: Path, index: bytes, files: dict[str, bytes]) -> None:
    name = WheelName.parse(path.name)
    own = {"__init__.py": init.read_bytes(), "index.json": index}
    files = files | {f"{name.distribution}/{file}": data for file, data in own.items()}
    write_new_wheel(path, files, _METADATA.format(name))
