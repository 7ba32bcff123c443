"""Finds the nvcc that a launch will use, and checks that it can compile for the GPUs."""

import os
import re
from typing import NamedTuple

from enginekiln.doctor import flashinfer
from enginekiln.doctor.environment import CudaVersion, Environment
from enginekiln.doctor.probing import probe
from enginekiln.engines.embedded.toolkit import chosen_toolkit, pips_toolkit
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.nvidia.fatbin import arch_from_number

_FIRST_CUDA_ON_PIP = 13  # The oldest major version whose nvcc is a Python package.
_NVCC_PACKAGES = ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")


class Fault(NamedTuple):
    """A problem with a tool. How serious it is depends on whether a launch compiles anything."""

    problem: str
    fix: str
    stops_prebuilt: bool = False  # Whether it also keeps prebuilt kernels from loading.


def offers_pips_tools(environment: Environment) -> bool:
    """Say whether an engine has our code that finds pip's nvcc and ninja. Upstream's has not."""
    return any(os.path.exists(e.folder / "_enginekiln_toolkit.py") for e in environment.engines)


def nvcc_fault(environment: Environment, archs: list[Arch]) -> Fault | None:
    """Choose an nvcc in the way that a launch does, and return what is wrong with it."""
    if command := flashinfer.nvcc_override(environment):
        return _fault_of(
            command, environment, archs, f"correct or unset {flashinfer.NVCC_VARIABLE}"
        )
    offered, cuda = offers_pips_tools(environment), environment.torch_cuda
    home = chosen_toolkit(environment.path if offered else (), os.environ)
    variable = next(filter(os.environ.get, ("CUDA_HOME", "CUDA_PATH")), None)
    toolkit = f"a CUDA {cuda} toolkit" if cuda else "a CUDA toolkit"
    fix = f"set {variable or 'CUDA_HOME'} to {toolkit}"
    if variable and offered and pips_toolkit(environment.path):
        fix = f"unset {variable}, so that pip's nvcc is used"
    elif not cuda or cuda.major >= _FIRST_CUDA_ON_PIP:
        fix += f", or{' unset it and' if variable else ''} install a bundle, which brings nvcc"
    nvcc = environment.packages.get("nvidia-cuda-nvcc")
    if nvcc and any(nvcc.site.glob("nvidia/cu*/bin/nvcc")) and not pips_toolkit([str(nvcc.site)]):
        is_pips = home and home.resolve().is_relative_to(nvcc.site.resolve())
        if is_pips or (offered and not home):
            return _mixed_versions(environment)
    if not home:
        problem = "there is no nvcc on PATH or in /usr/local/cuda, and CUDA_HOME is not set"
        return Fault(problem, fix)
    if not os.path.exists(home / "bin/nvcc"):
        return Fault(f"{variable or 'the toolkit'} is {home}, which has no bin/nvcc", fix)
    return _fault_of([str(home / "bin/nvcc")], environment, archs, fix)


def _mixed_versions(environment: Environment) -> Fault:
    found, cuda = environment.packages, environment.torch_cuda
    states = (f"{n} {found[n].version}" if n in found else f"no {n}" for n in _NVCC_PACKAGES)
    problem = f"the parts of pip's nvcc are not of one CUDA version ({', '.join(states)})"
    pins = (f"'{name}=={cuda}.*'" if cuda else name for name in _NVCC_PACKAGES)
    return Fault(problem, f"pip install {' '.join(pins)}, or install the bundle's requirements.txt")


def _fault_of(
    nvcc: list[str], environment: Environment, archs: list[Arch], fix: str
) -> Fault | None:
    """Run an nvcc, and compare its version with what the GPUs and the packages need."""
    name, answer = f"nvcc ({' '.join(nvcc)})", probe([*nvcc, "--version"])
    if not (version := CudaVersion.after("release ", answer.output)):
        return Fault(f"{name} does not run: {answer.failure or 'it gives no version'}", fix)
    name += f" is of CUDA {version}"
    for arch in archs:
        if (least := flashinfer.oldest_nvcc(environment, arch)) and version < least:
            problem = f"{name}, and below {least} FlashInfer loads no kernel on {arch}"
            return Fault(problem, fix, flashinfer.ARCH_VARIABLE not in os.environ)
    numbers = re.findall(r"compute_(\d+)", probe([*nvcc, "--list-gpu-arch"]).output)
    for arch in archs:
        if numbers and arch not in (arch_from_number(int(number)) for number in numbers):
            return Fault(f"{name}, which cannot compile for {arch}", fix)
    if (cuda := environment.torch_cuda) and cuda.major != version.major:
        return Fault(f"{name}, and torch is built for CUDA {cuda}", fix)
    return None
