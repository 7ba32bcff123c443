"""Checks the CUDA version and the GPUs that the installed torch was built for."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu import elf
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.nvidia import fatbin

_RUNTIME = re.compile(rb"libcudart\.so\.(\d+)\0")
# The string behind torch.cuda.get_arch_list().
_ARCH_LIST = re.compile(rb"\0((?:(?:sm|compute)_\d{2,3}[af]? ?)+)(?=\0)")
_LOCKED_RUNTIMES = ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12")


def _section(library: Path, name: str) -> bytes:
    """Read one section of a library that may be huge. Return no bytes if that fails."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            is_elf = data[: len(elf.MAGIC)] == elf.MAGIC
            span = elf.sections(cast(bytes, data)).get(name) if is_elf else None
            return data[span.start : span.stop] if span else b""
    except (OSError, ValueError):
        return b""


def _linked_majors(engine: Installed) -> set[int]:
    """Return the major versions of the CUDA runtime that the engine's libraries link to."""
    names = (_section(library, ".dynstr") for library in engine.folder.rglob("*.so"))
    return {int(major) for text in names for major in _RUNTIME.findall(text)}


def _reinstall_advice(torch: Installed, build: str) -> str:
    return (
        f"pip install --force-reinstall torch=={torch.version.partition('+')[0]}, "
        f"from an index with builds for {build}, or install the bundle's requirements.txt"
    )


def check_has_cuda(environment: Environment, lock: dict[str, str]) -> Iterator[Finding]:
    """Check that torch is a build for CUDA."""
    if (torch := environment.packages.get("torch")) and not environment.torch_cuda:
        version = lock.get("torch", torch.version).partition("+")[0]
        fix = f"pip install --force-reinstall torch=={version}, from an index with CUDA builds"
        yield Finding("error", "packages", f"torch {torch.version} has no CUDA support", fix)


def check_cuda_major(environment: Environment, lock: dict[str, str]) -> Iterator[Finding]:
    """Check that torch has the same major version of CUDA as the engines' binaries, or the lock."""
    if not (cuda := environment.torch_cuda):
        return
    needs = {
        f"the binaries of {engine.name} need": majors
        for engine in environment.engines
        if (majors := _linked_majors(engine))
    }
    # A release has builds for several CUDA versions, so trust its binaries before the lock.
    locked = (re.match(r"\d+", lock.get(name, "")) for name in _LOCKED_RUNTIMES)
    if not needs and (match := next(filter(None, locked), None)):
        needs["the lock needs"] = {int(match[0])}
    torch = environment.packages["torch"]
    for who, majors in needs.items():
        if cuda.major not in majors:
            wanted = f"CUDA {max(majors)}"
            problem = f"torch {torch.version} is built for CUDA {cuda}, and {who} {wanted}"
            yield Finding("error", "torch", problem, _reinstall_advice(torch, wanted))


def check_gpu_code(environment: Environment, archs: list[Arch]) -> Iterator[Finding]:
    """Check that torch has code for each architecture."""
    if not (torch := environment.packages.get("torch")):
        return
    lists = _ARCH_LIST.findall(_section(torch.folder / "lib/libtorch_python.so", ".rodata"))
    targets = re.findall(r"[a-z]+_\d+[af]?", max(lists, key=len, default=b"").decode())
    unserved = [arch for arch in archs if targets and not fatbin.chosen_target(targets, arch)]
    for arch in unserved:
        level = "error" if unserved == archs else "warning"
        problem = f"torch {torch.version} has no GPU code for {arch}, only {' '.join(targets)}"
        yield Finding(level, "torch", problem, _reinstall_advice(torch, str(arch)))
