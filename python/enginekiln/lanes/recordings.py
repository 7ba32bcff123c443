"""Reads and writes a recipe's lock, `recipes/NAME.lock`, which `enginekiln warm` fills.

The lock has one recording for each kind of GPU that the recipe was warmed on.
"""

from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.recipe import Recipe


class Recording(NamedTuple):
    """What one launch of a recipe compiled and tuned."""

    gpu: str  # The GPU's name, as its driver reports it.
    arch: str
    cpu: str
    modules: tuple[str, ...]  # What can be built again with no GPU.
    file: str  # The kernel cache, which holds the rest. It lies beside the lock.
    sha256: str


def lock_path(recipe: Recipe) -> Path:
    return recipe.path.with_suffix(".lock")


def _from_fields(fields: document.Fields) -> list[Recording]:
    found = [Recording(**item) for item in fields["recordings"]]
    for each in found:
        texts = (*each._replace(modules=""), *each.modules)  # type: ignore[arg-type]
        if not isinstance(each.modules, list) or not all(isinstance(t, str) for t in texts):
            raise ValueError("a recording has a field of the wrong type")
        if Path(each.file).name != each.file:
            raise ValueError(f"{each.file!r} is not the name of a file beside it")
    return [each._replace(modules=tuple(each.modules)) for each in found]


def read_recordings(recipe: Recipe) -> list[Recording]:
    """Return all recordings of a recipe. One that was never warmed has none."""
    path = lock_path(recipe)
    return document.read(path, _from_fields) if path.exists() else []


def recordings_for(recipe: Recipe, cpu: str, archs: Archs) -> list[Recording]:
    """Return the recordings that a build for these machines holds."""
    names = set(map(str, archs))
    return [each for each in read_recordings(recipe) if each.cpu == cpu and each.arch in names]


def render(recordings: list[Recording]) -> bytes:
    """Return the contents of a lock."""
    return document.render({"recordings": [each._asdict() for each in sorted(recordings)]})
