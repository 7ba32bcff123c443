"""Imports a built image into a lane. All of its files are written together, or none is."""

from collections.abc import Callable
from contextlib import ExitStack

from enginekiln.base.errors import UsageError
from enginekiln.base.reporting import warn
from enginekiln.base.transaction import changing, write_all
from enginekiln.fetch.origins.image import is_in_an_image, locate
from enginekiln.importer.images import binaries, proof
from enginekiln.importer.images.built_image import open_built_image
from enginekiln.importer.images.declaration import declare_image
from enginekiln.importer.images.environment import Environment
from enginekiln.importer.images.packages import PackageImport
from enginekiln.importer.images.patches import PatchImport
from enginekiln.importer.images.report import Report
from enginekiln.importer.images.runtime import runtime_of
from enginekiln.lanes.lane import LANES, workspace_root
from enginekiln.lanes.specs import Spec
from enginekiln.pipeline.locking import SpecFor, report_changes


def import_image(
    source: str, read_spec: Callable[[], Spec], spec_for: SpecFor, force: bool
) -> Report:
    """Give SPEC's lane what the image has, and list the differences that are left."""
    lane = (spec := read_spec()).lane
    if not (lane and spec.is_whole_lane and lane.root == workspace_root()):
        raise UsageError(
            "an image changes a lock and settings too, so SPEC must be a whole lane of your own. "
            "Make one with `enginekiln pin NAME SPEC`, and import the image into that."
        )
    with changing(lane.root / LANES, lane.patches):
        # Another command may have changed the lane while we waited for the lock.
        return _import(source, read_spec(), spec_for, force)


def _import(source: str, spec: Spec, spec_for: SpecFor, force: bool) -> Report:
    assert spec.lane
    wheel = spec.release.wheel
    base = Environment(*locate(wheel)) if is_in_an_image(wheel) else None
    image = open_built_image(source, spec.lane, base)
    report = Report(image.history)
    new = PackageImport(image, spec, base).plan(spec_for, report)
    runtime = runtime_of(new.lock, base, image.environment)
    with ExitStack() as opened:
        patches = PatchImport(image, new.lock, runtime, opened)
        patches.add_patches(report)
        engine = patches.series[wheel.name]
        layer, compiled = binaries.compiled_changes(image, engine.tree) or (0, {})
        if compiled:
            patches.add(engine, compiled, layer, report)
        # Locks come first, so that Bazel's copy of a series can detect a half-made change.
        writes = dict(new.writes)
        for series in (series for series in patches.series.values() if series.added):
            writes |= series.writes(force)
        report.differences += proof.package_differences(image, runtime, new.refusals)
        report.differences += proof.file_differences(image, runtime, patches, spec.target.backend)
        checkout = binaries.source_folder(image, engine.tree.source)
    writes |= declare_image(image, new.lock, base, checkout, new.own_wheels, report)
    report.written = [
        path for path, data in writes.items() if not path.is_file() or path.read_bytes() != data
    ]
    write_all(writes)
    report_changes(new.changes)
    if count := sum(not difference.in_base for difference in report.differences):
        warn(f"the lane's image will differ from this one in {count} ways, which the report lists")
    return report
