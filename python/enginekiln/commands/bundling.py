"""Builds a lane's bundle without Bazel, through the same steps and to the same bytes."""

import hashlib
from pathlib import Path

from enginekiln.base import atomic, host
from enginekiln.base.derived import kept
from enginekiln.base.errors import UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.locking import exclusive_folder
from enginekiln.base.reporting import say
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
from enginekiln.commands.checking import patched_requirements
from enginekiln.fetch.store import fetch_all
from enginekiln.gpu.arch import Arch
from enginekiln.lanes.lane import Lane, Release, all_locks, companion_folders
from enginekiln.lanes.pinning import pin_lane
from enginekiln.lanes.releases import Spec, derived_folder, open_release
from enginekiln.patches.series import Patch, read_series
from enginekiln.wheels.wheel import WheelName


def build_bundle(
    spec: Spec, patches: list[Patch], series: Path | None, arch: Arch, out: Path
) -> None:
    """`series` is the folder of `patches`, whose subfolders hold the companions'."""
    earlier_wheels(out)
    warn_of_no_machine(spec, arch)
    lane = _lane_of(spec, patches)
    lane.require_one_cpu()
    require_wheels(lane)
    modules = chosen_modules(lane, arch)
    folders = companion_folders(series) if series else {}
    parts = {lane.release.wheel.name: (spec._replace(lane=lane, target=lane.target), patches)}
    for name in sorted({*lane.pruned, *folders, *modules} - parts.keys()):
        own = read_series(folders[name]) if name in folders else []
        parts[name] = Spec(Release(lane.companion(name)[0]), lane.target, lane), own
    with atomic.scratch_beside(cache_folder() / "bundles/wheels") as scratch:
        wheels = [
            wheel
            for name, (part, own) in parts.items()
            for wheel in _wheels_of(lane, part, own, modules.get(name), arch, scratch)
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


def _lane_of(spec: Spec, patches: list[Patch]) -> Lane:
    """The lane that was named, or else one with this release, or else a new lock."""
    if spec.lane and spec.lane.release != spec.release:
        raise UsageError(f"a bundle holds a whole lane. Name {spec.lane.name} alone.")
    if spec.lane:
        return spec.lane
    needs = patched_requirements(spec, patches)
    for lane in () if needs else all_locks():
        if lane.release == spec.release and lane.target[:2] == spec.target[:2]:
            return lane
    key = hashlib.sha256(repr((spec.target[:2], needs)).encode()).hexdigest()[:16]
    path = derived_folder(spec.release.wheel) / f"lock-{key}.json"

    def lock(out: Path) -> None:
        say(f"Locking the runtime of {spec.release}")
        out.write_bytes(pin_lane(path, spec.release, spec.target, patched=needs).render())

    return Lane.read(kept(path, lock))


def _wheels_of(
    lane: Lane, spec: Spec, patches: list[Patch], modules: Modules | None, arch: Arch, out: Path
) -> list[Path]:
    name = spec.release.wheel.name
    with open_release(spec.release) as tree:
        overlay = overlay_of(spec, tree, patches, arch)
        built = built_modules(lane, tree.wheel, overlay, modules, arch) if modules else None
        if modules and built and not generators_of(name).wheel:
            files = packing.package_files(*built)
            return [assemble_wheel(spec, tree, overlay, arch, out, files, modules.suffix)]
        wheel = assemble_wheel(spec, tree, overlay, arch, out)
    if not built:
        return [wheel]
    kernels = out / own_wheel_name(name, WheelName.parse(wheel.name).version, lane.target)
    packing.write_own_wheel(name, *built, lane.target.on(arch), kernels)
    return [wheel, kernels]
