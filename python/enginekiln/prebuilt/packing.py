"""Puts compiled modules where their package looks for them."""

import json
from collections.abc import Mapping
from pathlib import Path

from enginekiln.arch import Arch
from enginekiln.audit import compiled_findings
from enginekiln.errors import InputError
from enginekiln.prebuilt import sglang_lookup
from enginekiln.prebuilt.recipes import LOOKUP, Recipe
from enginekiln.wheel import Recorded, WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: sglang_prebuilt
Version: {version}
Summary: The kernels that SGLang would compile at start-up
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
    files["sglang_prebuilt/__init__.py"] = LOOKUP.read_bytes()
    files[f"sglang_prebuilt/{sglang_lookup.INDEX}"] = json.dumps(index).encode()
    write_new_wheel(path, files, _METADATA.format(version=WheelName.parse(path.name).version))
