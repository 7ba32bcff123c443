"""Installs the two bundles that Bazel has built for its test of a recipe, and compares them."""

import json
from collections.abc import Sequence
from pathlib import Path

from enginekiln.lanes.recipe import Recipe
from enginekiln.serving.comparison.report import Report
from enginekiln.serving.comparison.runs import Comparison, Plan, require_comparable
from enginekiln.serving.environment import Environment
from enginekiln.serving.installing import bundle_contents, install
from enginekiln.serving.settings import Settings
from enginekiln.steps import comparison


def compare_bundles(folder: Path, given: Sequence[str], plan: Plan, scratch: Path) -> Report:
    """Compare what `steps.comparison` has written. `given` are more arguments for the servers."""
    new, old = (Environment(scratch / name, is_shared=True) for name in ("patched", "unpatched"))
    install(bundle_contents(folder / comparison.PATCHED), new)
    recipe = Recipe(folder, "", **json.loads((folder / comparison.RECIPE).read_bytes()))
    assert new.engine.server
    require_comparable(settings := Settings.of(new.engine.server, recipe, given, recipe.env))
    settings.require_model()
    install(bundle_contents(folder / comparison.UNPATCHED), old)
    tests = folder / comparison.TESTS if plan.test_files else None
    return Comparison(new, old, settings, plan).run(tests)
