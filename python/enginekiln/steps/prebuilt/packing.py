"""Puts what was built beforehand where its package looks for it."""

import json
from collections.abc import Mapping
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines import embedded
from enginekiln.lanes.target import Target
from enginekiln.steps.audit import compiled_findings
from enginekiln.steps.overlay import Overlay
from enginekiln.steps.prebuilt.choice import generators_of
from enginekiln.steps.prebuilt.recipes import Recipe
from enginekiln.wheels.wheel import Recorded, Wheel, WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: {0.distribution}
Version: {0.version}
Summary: What the engine would work out at start-up
"""


def package_files(recipes: Mapping[str, Recipe], libraries: Mapping[str, Path]) -> Overlay:
    """They go into the package's own wheel, so that they never outlive their sources."""
    return Overlay.of(
        {
            recipe.library: Recorded.compress(recipe.library, libraries[name].read_bytes(), True)
            for name, recipe in recipes.items()
            if recipe.library
        }
    )


def write_own_wheel(
    package: str,
    recipes: Mapping[str, Recipe],
    libraries: Mapping[str, Path],
    target: Target,
    path: Path,
) -> None:
    """A wheel of its own, so that an edit to the package's waits for none of this."""
    built = {name: recipe for name, recipe in recipes.items() if recipe.library}
    files = {recipe.library: libraries[name].read_bytes() for name, recipe in built.items()}
    for name, data in files.items():
        for finding in compiled_findings(name, data, target):
            raise InputError(f"{path.name} fails its audit: {finding}.")
    index = {
        recipe.key: {"library": Path(recipe.library).name, "sources": recipe.sources}
        for recipe in built.values()
    }
    _write(path, generators_of(package).lookup, json.dumps(index).encode(), files)


def join_own_wheels(parts: list[Path], path: Path) -> None:
    """For several architectures, each in a folder. A module's key holds its architecture."""
    name = WheelName.parse(path.name)
    package, index, files = name.distribution, dict[str, dict[str, object]](), {}
    for number, part in enumerate(parts):
        with Wheel(part) as wheel:
            files[f"{package}/__init__.py"] = bytes(wheel.read(f"{package}/__init__.py"))
            for key, entry in json.loads(wheel.read(f"{package}/index.json")).items():
                library = f"{number}/{entry['library']}"
                files[f"{package}/{library}"] = bytes(wheel.read(f"{package}/{entry['library']}"))
                if index.setdefault(key, entry | {"library": library})["library"] != library:
                    raise InputError(
                        f"{package} cannot tell the architectures' builds of {entry['library']} "
                        "apart. Build a bundle for each."
                    )
    files[f"{package}/index.json"] = json.dumps(index).encode()
    write_new_wheel(path, files, _METADATA.format(name))


def write_seed_wheel(installer: str, index: Path, path: Path) -> None:
    _write(path, installer, index.read_bytes(), {})


def _write(path: Path, init: str, index: bytes, files: dict[str, bytes]) -> None:
    name = WheelName.parse(path.name)
    own = {"__init__.py": embedded.path(init).read_bytes(), "index.json": index}
    files = files | {f"{name.distribution}/{file}": data for file, data in own.items()}
    write_new_wheel(path, files, _METADATA.format(name))
