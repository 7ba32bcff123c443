"""Builds a lane's bundle without Bazel, through the same steps and to the same bytes."""

from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, host
from enginekiln.base.errors import UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.locking import exclusive_folder
from enginekiln.fetch.store import fetch_all
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch
from enginekiln.pipeline.build import CUBINS, assemble_wheel, parts_of, warn_of_no_machine
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.selection import Series
from enginekiln.steps.prebuilt import packing
from enginekiln.steps.prebuilt.choice import (
    Modules,
    chosen_modules,
    generators_of,
    own_wheel_name,
    seed_of,
)
from enginekiln.steps.prebuilt.local import built_modules, collected
from enginekiln.steps.wheelhouse import earlier_wheels, require_wheels, write_bundle
from enginekiln.wheels.wheel import WheelName


class Piece(NamedTuple):
    """A package of a lane that we build, and do not take as it is."""

    spec: Spec
    patches: list[Patch]
    modules: Modules | None


def build_bundle(all_series: list[Series], archs: Archs, out: Path) -> None:
    earlier_wheels(out)
    lane = whole_lane(all_series[0], archs, "a bundle")
    pieces = pieces_of(lane, all_series, archs)
    with atomic.scratch_beside(cache_folder() / "bundles/wheels") as scratch:
        wheels = [w for piece in pieces.values() for w in wheels_of(lane, piece, archs, scratch)]
        pins = [pin for pin in lane.runtime if pin.name not in pieces]
        runtime = {pin.file: path for pin, path in zip(pins, fetch_all(pins), strict=True)}
        wheels += seed_wheels(lane, scratch)
        with exclusive_folder(out):
            write_bundle(lane, wheels, runtime, out)


def require_whole_lane(spec: Spec, result: str) -> None:
    if spec.lane and not spec.is_whole_lane:
        raise UsageError(f"{result} holds a whole lane. Name {spec.lane.name} alone.")


def whole_lane(series: Series, archs: Archs, result: str) -> Lane:
    spec = series.spec
    warn_of_no_machine(spec, archs)
    require_whole_lane(spec, result)
    lane = lock_of(spec, series.patches)
    lane.require_one_cpu()
    require_wheels(lane)
    return lane


def pieces_of(lane: Lane, all_series: list[Series], archs: Archs) -> dict[str, Piece]:
    """The first series, and the first piece, are the engine's."""
    modules, compiling = chosen_modules(lane, *archs), all_series[0].spec.compiling
    own = {series.package: series.patches for series in all_series}
    specs = {lane.release.wheel.name: all_series[0].spec._replace(lane=lane, target=lane.target)}
    for name in sorted({*lane.pruned, *lane.loosened, *own, *modules} - specs.keys()):
        specs[name] = Spec(Release(lane.companion(name)[0]), lane.target, lane, compiling=compiling)
    return {name: Piece(spec, own.get(name, []), modules.get(name)) for name, spec in specs.items()}


def seed_wheels(lane: Lane, out: Path) -> list[Path]:
    # Collecting runs the engine, and the answers hold for any CPU.
    runnable = lane.lock_for(host.cpu())
    if not (runnable and (seeded := seed_of(runnable))):
        return []
    seed, name = seeded
    packing.write_seed_wheel(seed.installer, collected(seed, runnable), out / name)
    return [out / name]


def wheels_of(lane: Lane, piece: Piece, archs: Archs, out: Path) -> dict[Path, Path | None]:
    """Its own, with the pruned wheel that it was made from; and any with its prebuilt modules."""
    spec, patches, modules = piece
    name = spec.release.wheel.name
    with open_release(spec.release) as tree:
        made = parts_of(spec, tree, patches, archs)
        overlay, pruned = made.overlay, made.pruned
        if modules and not generators_of(name).wheel:
            files = packing.package_files(
                *built_modules(lane, tree.wheel, overlay, modules, *archs)
            )
            made = made._replace(built=[*made.built, files], suffix=made.suffix + modules.suffix)
            return {assemble_wheel(spec, made, archs, out): pruned}
        wheel = assemble_wheel(spec, made, archs, out)
        if not modules:
            return {wheel: pruned}
        version = WheelName.parse(wheel.name).version.removesuffix(CUBINS)
        file = own_wheel_name(name, version, lane.target)
        parts = [out / str(arch) / file for arch in archs]
        for arch, part in zip(archs, parts, strict=True):
            built = built_modules(lane, tree.wheel, overlay, chosen_modules(lane, arch)[name], arch)
            packing.write_own_wheel(name, *built, lane.target.on(arch), part)
    if len(parts) == 1:
        return {wheel: pruned, parts[0]: None}
    packing.join_own_wheels(parts, out / file)
    return {wheel: pruned, out / file: None}
