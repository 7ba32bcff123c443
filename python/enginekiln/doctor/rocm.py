"""Checks an installation for AMD GPUs: the device files, torch's build, and the GPU code."""

import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from enginekiln.base.errors import InputError
from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.engines import ENGINES
from enginekiln.engines.guard import init_path
from enginekiln.gpu.amd import bundles, devices
from enginekiln.gpu.arch import BACKENDS, Arch, archs_of, format_archs

_ROCM = BACKENDS["amd"]


def is_used(environment: Environment, engine: Installed) -> bool:
    """Say whether an engine is for ROCm, by our manifest or else by its version or its torch."""
    if manifest := engine.manifest:
        return bool(_ROCM.parse_arch(manifest.archs[0].name))
    return _ROCM.is_named_in(engine.version) or _has_hip(environment.packages.get("torch"))


def _has_hip(torch: Installed | None) -> bool:
    return bool(torch and re.search(_ROCM.torch_build, torch.read_text("version.py")))


def check(environment: Environment, main: Installed, arch: Arch | None) -> Iterator[Finding]:
    """Yield the findings about the GPUs. `arch` takes the place of this machine's."""
    archs = (arch,) if arch else archs_of(devices.candidate_gpus())
    if not archs:
        yield _no_gpu()
    for engine in environment.engines:
        built_for = manifest.archs if (manifest := engine.manifest) else ()
        others = [each for each in archs if built_for and each not in built_for]
        for each in others:
            problem = f"{engine.name} is built for {format_archs(built_for)}, and the GPU is {each}"
            fix = f"install the {engine.name} wheel for {each}, or set HIP_VISIBLE_DEVICES"
            yield Finding("error" if len(others) == len(archs) else "warning", "gpu", problem, fix)
    # Only the GPUs that the engine is for matter, and not also a CPU's own graphics.
    wanted = main.manifest.archs if main.manifest else archs
    wanted = tuple(each for each in archs if each in wanted) or wanted
    # sglang-kernel's builds for ROCm go by several names. The audit has checked our own wheels.
    for package in (each for each in environment.packages.values() if not each.manifest):
        for known in (each for each in ENGINES.values() if init_path(each) in package.record):
            libraries = (package.site / known.package).rglob("*.so")
            yield from _check_code(package, "gpu", libraries, wanted)
    if not (torch := environment.packages.get("torch")):
        return
    if not _has_hip(torch):
        problem = f"torch {torch.version} is not built for ROCm, and {main.name} is"
        yield Finding("error", "torch", problem, "install the bundle's requirements.txt")
    yield from _check_code(torch, "torch", [torch.folder / "lib" / _ROCM.torch_library], wanted)


def _no_gpu() -> Finding:
    gpus = devices.installed_gpus()
    if gpus and all(gpu.closed for gpu in gpus):
        problem = f"the {gpus[0].arch} cannot be used, as {gpus[0].closed} cannot be opened"
        fix = "join the groups render and video, or give the container /dev/kfd and /dev/dri"
        return Finding("error", "driver", problem, fix)
    fix = "run this where it serves, or name the GPU with --arch"
    return Finding("note", "gpu", "no AMD GPU is visible, so the GPU code was not checked", fix)


def _check_code(
    package: Installed, topic: str, libraries: Iterable[Path], archs: tuple[Arch, ...]
) -> Iterator[Finding]:
    """Report each architecture for which none of a package's libraries has code."""
    try:
        found = [bundle for path in libraries if archs for bundle in _bundles_in(path)]
    except InputError as error:
        fix = f"make sure yourself that {package.name} is built for {format_archs(archs)}"
        yield Finding("warning", topic, str(error), fix)
        return
    unserved = [arch for arch in archs if found and not any(b.serving(arch) for b in found)]
    for arch in unserved:
        held = " ".join(sorted({str(image) for bundle in found for image in bundle.images}))
        problem = f"{package.name} {package.version} has no GPU code for {arch}, only {held}"
        level = "error" if len(unserved) == len(archs) else "warning"
        yield Finding(level, topic, problem, f"install a build of {package.name} for {arch}")


def _bundles_in(library: Path) -> list[bundles.Bundle]:
    """Read the bundles of a library that may have gigabytes."""
    if not (library.is_file() and library.stat().st_size):
        return []
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return bundles.bundles(cast(bytes, data), str(library))
