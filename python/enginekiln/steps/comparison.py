"""The step that writes the folder from which Bazel's test of a lane's patches runs."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from enginekiln.lanes.lane import Lane
from enginekiln.steps.wheelhouse import write_bundle

PATCHED, UNPATCHED, TESTS, RECIPE = "patched", "unpatched", "tests", "recipe.json"


def write_comparison(
    *,
    lane: Lane,
    wheels: Sequence[Path],
    unpatched: Sequence[Path],
    runtime: Sequence[Path] = (),
    tests: Path,
    recipe: str,
    out: Path,
) -> None:
    """Write a bundle with `wheels` and one with `unpatched`. `recipe` is its settings, as JSON."""
    write_bundle(lane=lane, wheels=wheels, runtime=runtime, out=out / PATCHED)
    write_bundle(lane=lane, wheels=unpatched, runtime=runtime, out=out / UNPATCHED)
    (out / TESTS).mkdir()
    for file in tests.iterdir():
        shutil.copyfile(file, out / TESTS / file.name)
    (out / RECIPE).write_text(recipe)
