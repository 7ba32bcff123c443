"""Runs all of the doctor's checks, and checks that the engine has the patches of its lane."""

from collections.abc import Iterator
from functools import partial

from enginekiln.base import host
from enginekiln.doctor import (
    bytecode,
    compilers,
    files,
    flashinfer,
    hardware,
    kernel_cache,
    libraries,
    overwrites,
    packages,
    rocm,
    torch_build,
)
from enginekiln.doctor.environment import CudaVersion, Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu.arch import BACKENDS, Arch, archs_of, backend_of, format_archs
from enginekiln.gpu.nvidia import devices
from enginekiln.lanes.lane import Lane, lane_files
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import patch_set, read_series_if_any
from enginekiln.pipeline.selection import series_of
from enginekiln.wheels.install_record import InstallRecord


def examine(
    environment: Environment,
    lane: Lane | None,
    lock: dict[str, str] | None,
    arch: Arch | None,
    recipe: Recipe | None = None,
) -> Iterator[Finding]:
    """Yield every finding for an environment.

    `lane` and `lock` are what the user expects to be installed. Without them, the lane is the one
    that has the engine's release. `arch` takes the place of this machine's GPUs. A `recipe` of
    the lane may leave patches out.
    """
    if (record := InstallRecord.read(folder := environment.scripts.parent)).unfinished:
        problem = f"an install into {folder} has not finished, so its files are of two builds"
        fix = f"run `enginekiln install {record.spec or 'SPEC'} --into {folder}` again"
        yield Finding("error", "files", problem, fix)
        return
    if not environment.engines:
        fix = "give --python the interpreter that serves, or install a bundle"
        yield Finding("error", "engine", f"{environment.python} has no engine installed", fix)
        return
    main, strict = environment.engines[0], bool(lane or lock)
    if lane:
        main = environment.packages.get(lane.release.wheel.name, main)
    named_lane, lane = lane, lane or _find_lane(main)
    lane = lane and (lane.lock_for(host.cpu()) or lane)
    patched = lane.patched_companions if lane else []
    others = [p for n, p in environment.packages.items() if n in patched or p.manifest]
    for package in {p.name: p for p in (*environment.engines, *others)}.values():
        yield from _check_patches(package, package is main, lane, bool(named_lane), recipe)
        if manifest := package.manifest:
            yield from files.check_files(environment, package, manifest)
    if lock is None:
        lock = {pin.name: pin.version for pin in lane.runtime} if lane else {}
        if named_lane:
            lock[named_lane.release.wheel.name] = named_lane.release.version
    if not lock:
        problem = (
            f"no lane has {main.name} {main.version}, so only its own requirements were checked"
        )
        yield Finding("note", "packages", problem, "give --lock the bundle's requirements.txt")
    yield from packages.check_packages(environment, main, lock, strict)
    yield from overwrites.check_overwrites(environment)
    yield from libraries.check_libraries(environment, lock)
    check_gpus = rocm.check if rocm.is_used(environment, main) else partial(_check_cuda, lock=lock)
    yield from check_gpus(environment, main, arch)
    yield from compilers.check_triton_tools(environment)
    yield from bytecode.check_bytecode(environment)


def _check_cuda(
    environment: Environment, main: Installed, arch: Arch | None, lock: dict[str, str]
) -> Iterator[Finding]:
    """Yield the findings about NVIDIA's GPUs, driver and compilers."""
    gpus = [devices.Gpu("GPU", "", str(arch))] if arch else devices.candidate_gpus()
    driver = CudaVersion(*version) if (version := devices.driver_cuda_version()) else None
    if arch and backend_of((arch,)) is not BACKENDS["nvidia"]:
        problem = f"{main.name} is built for CUDA, and {arch} needs ROCm"
        yield Finding("error", "gpu", problem, f"install a bundle for {arch}, from a ROCm base")
        return
    for engine in environment.engines:
        yield from hardware.check_gpu_code(engine, gpus, driver)
    # If no GPU is visible, check for the ones that the wheel was built for.
    archs = list(archs_of(gpus) or (manifest.archs if (manifest := main.manifest) else ()))
    yield from torch_build.check_has_cuda(environment, lock)
    yield from torch_build.check_cuda_major(environment, lock)
    yield from torch_build.check_gpu_code(environment, archs)
    yield from flashinfer.check_kernel_packages(environment)
    yield from compilers.check_kernel_tools(environment, archs)
    yield from compilers.check_triton_ptxas(environment, archs)
    yield from kernel_cache.check_kernel_cache(environment)
    if driver:
        yield from hardware.check_driver(environment.torch_cuda, driver)
    elif arch:
        yield Finding("note", "driver", "there is no driver to check", "run this where it serves")
    if not gpus:
        fix = "run this where it serves, or name the GPU with --arch"
        yield Finding("note", "gpu", "no GPU is visible, so the GPU code was not checked", fix)


def _find_lane(engine: Installed) -> Lane | None:
    """Find a lane with the engine's release. Prefer one that has the same patches too."""
    manifest = engine.manifest
    release = f"{engine.name} {manifest.upstream_version if manifest else engine.version}"
    lanes = [lane for lane in map(Lane.read, lane_files().values()) if str(lane.release) == release]
    installed = manifest.patch_set.partition(".")[0] if manifest else None
    same = (lane for lane in lanes if installed and _patch_set_in(lane, engine.name) == installed)
    return next(same, lanes[0] if lanes else None)


def _patch_set_in(lane: Lane, name: str, recipe: Recipe | None = None) -> str | None:
    """Return the patch set that the lane gives a package, or None if it does not build it."""
    spec = Spec(lane.release, lane.target, lane, recipe=recipe)
    all_series = series_of(spec, read_series_if_any(lane.patches), lane.patches)
    return next((patch_set(each.patches) for each in all_series if each.package == name), None)


def _check_patches(
    package: Installed, is_main: bool, lane: Lane | None, is_lane_named: bool, recipe: Recipe | None
) -> Iterator[Finding]:
    """Check that a package was built by enginekiln, and with the lane's patches."""
    name, manifest = package.name, package.manifest
    wanted = _patch_set_in(lane, name, recipe) if lane else None
    if not manifest and (is_main or wanted):
        problem = f"{name} {package.version} is upstream's wheel, with none of your patches"
        yield Finding("error", "engine", problem, files.reinstall_command(name))
    elif lane and manifest and wanted and wanted != manifest.patch_set.partition(".")[0]:
        found = f"{name} has the patch set {manifest.patch_set}"
        problem = f"{found}, and the lane {lane.name} has {wanted}"
        command = f"enginekiln bundle {lane.name} --arch {format_archs(manifest.archs)}"
        fix = f"install what `{command}` builds, if that lane is the one you mean"
        yield Finding("error" if is_lane_named else "note", "engine", problem, fix)
