"""The step that applies a patch series to a release."""

import json
from collections.abc import Sequence
from pathlib import Path

from enginekiln.engines.source import open_tree
from enginekiln.lanes.target import Target
from enginekiln.patches.series import Patch
from enginekiln.steps.overlay import OVERLAY, make_overlay
from enginekiln.steps.plan import make_plan, pinned_cmake


def apply_patches(
    *,
    wheel: Path,
    sources: Path | None = None,
    patches: Sequence[Patch] = (),
    target: Target,
    packages: str,
    cmake: Path | None = None,
    compile_all: bool = False,
    also_read: str = "{}",
    jobs: Sequence[str] = (),
    out: Path,
) -> None:
    """Write the files that the patches change as an overlay, and any compile jobs.

    `packages` holds, as JSON, the versions that the lane overrides, and `also_read` the argument
    of `make_plan`. `jobs` names the compile jobs that later steps expect. With `compile_all`, they
    cover every extension's sources.
    """
    with open_tree(wheel, sources) as tree:
        plan = make_plan(
            tree,
            [*patches],
            target,
            lambda: cmake or pinned_cmake(),
            list_extensions=compile_all,
            also_read=json.loads(also_read),
        )
        make_overlay(plan, json.loads(packages)).write(out / OVERLAY)
        if plan.native:
            from enginekiln.steps.native.jobs import write_jobs  # noqa: PLC0415 - slow to import

            write_jobs(plan, compile_all, jobs, out)
