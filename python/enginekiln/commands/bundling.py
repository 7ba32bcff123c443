"""Builds a lane's bundle without Bazel, through the same steps and to the same bytes."""

from pathlib import Path

from enginekiln.base import atomic, host
from enginekiln.base.errors import UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.locking import exclusive_folder
from enginekiln.build.prebuilt import packing
from enginekiln.build.prebuilt.choice import (
    Modules,
    chosen_modules,
    generators_of,
    own_wheel_name,
    seed_of,
)
from enginekiln.build.prebuilt.local import built_modules, collected
from enginekiln.build.wheelhouse import earlier_wheels, require_wheels, write_bundle
from enginekiln.commands.build import assemble_wheel, overlay_of, warn_of_no_machine
from enginekiln.commands.locking import lock_of
from enginekiln.commands.selection import Series
from enginekiln.fetch.store import fetch_all
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch
from enginekiln.wheels.wheel import WheelName


def build_bundle(all_series: list[Series], archs: Archs, out: Path) -> None:
    """The first series is the engine's."""
    spec, patches, _ = all_series[0]
    earlier_wheels(out)
    warn_of_no_machine(spec, archs)
    if spec.lane and not spec.is_whole_lane:
        raise UsageError(f"a bundle holds a whole lane. Name {spec.lane.name} alone.")
    lane = lock_of(spec, patches)
    lane.require_one_cpu()
    require_wheels(lane)
    modules = chosen_modules(lane, *archs)
    own = {series.package: series.patches for series in all_series}
    parts = {lane.release.wheel.name: (spec._replace(lane=lane, target=lane.target), patches)}
    for name in sorted({*lane.pruned, *lane.loosened, *own, *modules} - parts.keys()):
        parts[name] = Spec(Release(lane.companion(name)[0]), lane.target, lane), own.get(name, [])
    with atomic.scratch_beside(cache_folder() / "bundles/wheels") as scratch:
        wheels = [
            wheel
            for name, (part, series) in parts.items()
            for wheel in _wheels_of(lane, part, series, modules.get(name), archs, scratch)
        ]
        pins = [pin for pin in lane.runtime if pin.name not in parts]
        runtime = {pin.file: path for pin, path in zip(pins, fetch_all(pins), strict=True)}
        # Collecting runs the engine, and the answers hold for any CPU.
        runnable = lane.lock_for(host.cpu())
        if runnable and (seeded := seed_of(runnable)):
            seed, name = seeded
            packing.write_seed_wheel(seed.installer, collected(seed, runnable), scratch / name)
            wheels.append(scratch / name)
        with exclusive_folder(out):
            write_bundle(lane, wheels, runtime, out)


def _wheels_of(
    lane: Lane, spec: Spec, patches: list[Patch], modules: Modules | None, archs: Archs, out: Path
) -> list[Path]:
    name = spec.release.wheel.name
    with open_release(spec.release) as tree:
        overlay = overlay_of(spec, tree, patches, archs)
        if modules and not generators_of(name).wheel:
            files = packing.package_files(
                *built_modules(lane, tree.wheel, overlay, modules, *archs)
            )
            return [assemble_wheel(spec, tree, overlay, archs, out, files, modules.suffix)]
        wheel = assemble_wheel(spec, tree, overlay, archs, out)
        if not modules:
            return [wheel]
        file = own_wheel_name(name, WheelName.parse(wheel.name).version, lane.target)
        parts = [out / str(arch) / file for arch in archs]
        for arch, part in zip(archs, parts, strict=True):
            built = built_modules(lane, tree.wheel, overlay, chosen_modules(lane, arch)[name], arch)
            packing.write_own_wheel(name, *built, lane.target.on(arch), part)
    if len(parts) == 1:
        return [wheel, *parts]
    packing.join_own_wheels(parts, out / file)
    return [wheel, out / file]
