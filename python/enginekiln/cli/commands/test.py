"""`enginekiln test`: compare a patched engine with the same one without its patches."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.base import reporting
from enginekiln.base.errors import InputError
from enginekiln.cli import comparison_options, options
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import read_series
from enginekiln.pipeline.selection import Series, only, series_of
from enginekiln.serving.comparison.from_sources import compare_builds
from enginekiln.serving.settings import Settings
from enginekiln.steps.image.settings import server_of
from enginekiln.workspace import bisecting


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "The words after `--` go to both servers, as with `serve`. It exits with 1 if the patches "
        "change the answers or the speed by more than the limits, or fail a test of upstream's. "
        "It also exits with 1 if the speed varies too much to tell."
    )
    options.add_build_options(parser)
    text = "keep this patch in the unpatched engine, which needs it to start; may be repeated"
    options.add_repeated(parser, "--keep", "PATCH", text)
    comparison_options.add(parser)


def _trial_series(spec: Spec, trial: Path) -> list[Series]:
    """Read the patches of the trial that `bisect` runs us for. It has left out what it must."""
    folder = trial / bisecting.TRIAL_PATCHES
    spec = spec._replace(recipe=spec.recipe and spec.recipe._replace(without={}))
    return series_of(spec, read_series(folder), folder)


def run(arguments: Namespace) -> int:
    if not (trial := os.environ.get(bisecting.TRIAL_VARIABLE)):
        return _test(arguments, None)
    try:
        return _test(arguments, Path(trial))
    except InputError as error:  # Whatever keeps us from testing says nothing about the patches.
        reporting.display.say(f"error: {error}")
        return bisecting.CANNOT_RUN


def _test(arguments: Namespace, trial: Path | None) -> int:
    plan = comparison_options.chosen_plan(arguments)
    options.require_gpu(arguments)
    spec, archs = options.chosen_build(arguments, options.IndexUse.RUNTIME)
    settings = Settings.of(
        server_of(spec.release), spec.recipe, arguments.rest, spec.launch_variables()
    )
    settings.require_model()
    if trial:
        patched = _trial_series(spec, trial)
        kept = options.chosen_series(spec, arguments) if arguments.keep else patched
    else:
        kept = patched = options.edited_series(spec, arguments)
    report = compare_builds(patched, only(kept, arguments.keep), archs, settings, plan, trial)
    code = comparison_options.show(arguments, report)
    return bisecting.SKIP if trial and report.is_undecided else code
