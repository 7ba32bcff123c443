"""Runs every check that applies."""

import os
from collections.abc import Iterator

from enginekiln.base import host
from enginekiln.doctor import (
    bytecode,
    compilers,
    files,
    flashinfer_parts,
    hardware,
    packages,
    torch_build,
)
from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu.arch import Arch, format_archs
from enginekiln.gpu.nvidia import devices
from enginekiln.gpu.nvidia.fatbin import arch_from_number
from enginekiln.lanes.lane import Lane, lane_files
from enginekiln.patches.series import patch_set, read_series_if_any
from enginekiln.wheels.manifest import Manifest


def examine(
    environment: Environment, lane: Lane | None, lock: dict[str, str] | None, arch: Arch | None
) -> Iterator[Finding]:
    """`lane` and `lock` are what the user expects. Without them, the engine's release says."""
    if not environment.engines:
        fix = "give --python the interpreter that serves, or install a bundle"
        yield Finding("error", "engine", f"{environment.python} has no engine installed", fix)
        return
    main, strict = environment.engines[0], bool(lane or lock)
    if lane:
        main = environment.packages.get(lane.release.wheel.name, main)
    cards = [devices.Gpu("GPU", "", str(arch))] if arch else devices.candidate_gpus()
    driver = devices.driver_cuda_version()
    expected, lane = lane, lane or _lane_of(main)
    lane = lane and (lane.lock_for(host.cpu()) or lane)
    patched = lane.patched_companions if lane else []
    others = [p for n, p in environment.packages.items() if n in patched or "+sm" in p.version]
    for package in {p.name: p for p in (*environment.engines, *others)}.values():
        built = package.manifest
        yield from _check_origin(package, built, package is main, lane, bool(expected))
        if built:
            yield from files.check_files(environment, package, built)
    for engine in environment.engines:
        built = engine.manifest
        yield from hardware.check_gpu_code(engine, built, cards, driver)
    if lock is None:
        lock = {pin.name: pin.version for pin in lane.runtime} if lane else {}
        if expected:
            lock[expected.release.wheel.name] = expected.release.version
    if not lock:
        problem = (
            f"no lane has {main.name} {main.version}, so only its own requirements were checked"
        )
        yield Finding("note", "packages", problem, "give --lock the bundle's requirements.txt")
    yield from packages.check_packages(environment, main, lock, strict)
    archs = sorted({arch_from_number(int(card.arch[2:])) for card in cards})
    # With no GPU in sight, the wheel still says which one it will serve on.
    archs = archs or (list(built.archs) if (built := main.manifest) else [])
    yield from torch_build.check_cuda_major(environment, lock)
    yield from torch_build.check_gpu_code(environment, archs)
    yield from flashinfer_parts.check_parts(environment, os.environ)
    yield from compilers.check_kernel_tools(environment, archs, os.environ)
    yield from compilers.check_triton_tools(environment, os.environ)
    yield from bytecode.check_bytecode(environment, os.environ)
    if driver:
        yield from hardware.check_driver(environment.torch_cuda, driver)
    elif arch:
        yield Finding("note", "driver", "there is no driver to check", "run this where it serves")
    if not cards:
        fix = "run this where it serves, or name the GPU with --arch"
        yield Finding("note", "gpu", "no GPU is visible, so the GPU code was not checked", fix)


def _lane_of(engine: Installed) -> Lane | None:
    """Of the lanes with this release, the one with the same patches if there is one."""
    built = engine.manifest
    release = f"{engine.name} {built.upstream_version if built else engine.version}"
    lanes = [lane for lane in map(Lane.read, lane_files().values()) if str(lane.release) == release]
    same = (lane for lane in lanes if built and _wanted(lane, engine.name) == _patches_of(built))
    return next(same, lanes[0] if lanes else None)


def _patches_of(built: Manifest) -> str:
    return built.patch_set.partition(".")[0]


def _wanted(lane: Lane, name: str) -> str | None:
    """The patch set that the lane gives a package; None if it leaves the package alone."""
    if name == lane.release.wheel.name:
        folder = lane.patches
    elif name in lane.patched_companions:
        folder = lane.companion(name)[1]
    else:
        return None
    return patch_set(read_series_if_any(folder))


def _check_origin(
    engine: Installed, built: Manifest | None, is_main: bool, lane: Lane | None, expected: bool
) -> Iterator[Finding]:
    wanted = _wanted(lane, engine.name) if lane else None
    if not built and (is_main or wanted):
        problem = f"{engine.name} {engine.version} is upstream's wheel, with none of your patches"
        yield Finding("error", "engine", problem, files.reinstall(engine.name))
    elif lane and built and wanted and wanted != _patches_of(built):
        problem = (
            f"{engine.name} has the patch set {built.patch_set}, "
            f"and the lane {lane.name} has {wanted}"
        )
        fix = (
            f"install what `enginekiln bundle {lane.name} --arch {format_archs(built.archs)}` builds, "
            f"if that lane is the one you mean"
        )
        yield Finding("error" if expected else "note", "engine", problem, fix)
