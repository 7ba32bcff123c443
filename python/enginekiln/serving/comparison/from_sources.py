"""Builds and installs a series with and without its patches, and compares the two."""

from pathlib import Path

from enginekiln.base.reporting import note
from enginekiln.gpu.arch import Archs
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import Series
from enginekiln.serving.builds import UNPATCHED_SUFFIX, install_build, shared_environment
from enginekiln.serving.comparison.machine_share import MachineShare
from enginekiln.serving.comparison.report import Report
from enginekiln.serving.comparison.runs import Comparison, Plan, require_comparable
from enginekiln.serving.settings import Settings


def compare_builds(
    patched: list[Series],
    unpatched: list[Series],
    archs: Archs,
    settings: Settings,
    plan: Plan,
    saved: Path | None,
) -> Report:
    """Compare two builds. The folder `saved` keeps the unpatched one's results for later."""
    require_comparable(settings)
    if not any(series.patches for series in patched):
        note("there are no patches, so the engine is compared with itself")
    with (
        shared_environment(patched, archs) as new,
        shared_environment(unpatched, archs, UNPATCHED_SUFFIX) as old,
        local_runner() as runner,
    ):
        with MachineShare().working():
            install_build(patched, archs, new)
            install_build(unpatched, archs, old)
            step = Graph(patched, runner).upstream_tests()
            tests = runner.path(step.output) if plan.test_files else None
        return Comparison(new, old, settings, plan).run(tests, saved)
