"""Whether the nvcc that a launch will choose can do its work."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from enginekiln.doctor.environment import Environment, text_of
from enginekiln.doctor.flashinfer_parts import FLASHINFER
from enginekiln.doctor.programs import ask
from enginekiln.engines.embedded.toolkit import chosen_toolkit, pips_toolkit
from enginekiln.gpu.arch import Arch
from enginekiln.gpu.nvidia.fatbin import arch_from_number

_FIRST_ON_PIP = 13  # The oldest CUDA whose nvcc is a package.
_PIPS_PARTS = ("nvidia-cuda-runtime", "nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm")


class Fault(NamedTuple):
    problem: str
    fix: str
    stops_prebuilt: bool = False


def offers_pips_tools(environment: Environment) -> bool:
    """Upstream's wheels do not, nor do those of older enginekiln releases."""
    return any(os.path.exists(e.folder / "_enginekiln_toolkit.py") for e in environment.engines)


def nvcc_fault(
    environment: Environment, archs: list[Arch], variables: Mapping[str, str]
) -> Fault | None:
    # Other engines' own kernels do not heed this variable.
    if environment.compiling == {FLASHINFER} and (
        command := variables.get("FLASHINFER_NVCC", "").split()
    ):
        fix = "correct or unset FLASHINFER_NVCC"
        return _fault_of(command, environment, archs, variables, fix)
    offered, cuda = offers_pips_tools(environment), environment.torch_cuda
    home = chosen_toolkit(environment.path if offered else (), variables)
    named = next((name for name in ("CUDA_HOME", "CUDA_PATH") if variables.get(name)), None)
    toolkit = f"a CUDA {cuda[0]}.{cuda[1]} toolkit" if cuda else "a CUDA toolkit"
    bundle = " install a bundle, which brings nvcc" if not cuda or cuda[0] >= _FIRST_ON_PIP else ""
    fix = f"set CUDA_HOME to {toolkit}" + (bundle and f", or{bundle}")
    if named and offered and pips_toolkit(environment.path):
        fix = f"unset {named}, so that pip's nvcc is used"
    elif named:
        fix = f"set {named} to {toolkit}" + (bundle and f", or unset it and{bundle}")
    nvcc = environment.packages.get("nvidia-cuda-nvcc")
    if nvcc and any(nvcc.site.glob("nvidia/cu*/bin/nvcc")) and not pips_toolkit([str(nvcc.site)]):
        is_pips = home and home.resolve().is_relative_to(nvcc.site.resolve())
        if is_pips or (offered and not home):
            return _mixed_parts(environment)
    if not home:
        return Fault(
            "there is no nvcc on PATH or in /usr/local/cuda, and CUDA_HOME is not set", fix
        )
    if not os.path.exists(home / "bin/nvcc"):
        return Fault(f"{named or 'the toolkit'} is {home}, which has no bin/nvcc", fix)
    return _fault_of([str(home / "bin/nvcc")], environment, archs, variables, fix)


def _mixed_parts(environment: Environment) -> Fault:
    found = environment.packages
    states = (
        f"{name} {found[name].version}" if name in found else f"no {name}" for name in _PIPS_PARTS
    )
    problem = f"the parts of pip's nvcc are not of one CUDA version ({', '.join(states)})"
    cuda = environment.torch_cuda
    pins = (f"'{name}=={cuda[0]}.{cuda[1]}.*'" if cuda else name for name in _PIPS_PARTS)
    return Fault(problem, f"pip install {' '.join(pins)}, or install the bundle's requirements.txt")


def _fault_of(
    command: list[str],
    environment: Environment,
    archs: list[Arch],
    variables: Mapping[str, str],
    fix: str,
) -> Fault | None:
    name, answer = f"nvcc ({' '.join(command)})", ask([*command, "--version"], variables)
    if not (match := re.search(r"release (\d+)\.(\d+)", answer.output)):
        return Fault(f"{name} does not run: {answer.failure or 'it gives no version'}", fix)
    version = int(match[1]), int(match[2])
    name += " is of CUDA {}.{}".format(*version)
    for arch in archs:
        if version < (least := _least_for_flashinfer(environment, arch)):
            problem = (
                f"{name}, and below {least[0]}.{least[1]} FlashInfer loads no kernel on {arch}"
            )
            # That list replaces its own look at the GPU and at nvcc.
            return Fault(problem, fix, "FLASHINFER_CUDA_ARCH_LIST" not in variables)
    known = re.findall(r"compute_(\d+)", ask([*command, "--list-gpu-arch"], variables).output)
    for arch in archs:
        if known and arch not in (arch_from_number(int(number)) for number in known):
            return Fault(f"{name}, which cannot compile for {arch}", fix)
    if (cuda := environment.torch_cuda) and cuda[0] != version[0]:
        return Fault(f"{name}, and torch is built for CUDA {cuda[0]}.{cuda[1]}", fix)
    return None


def _least_for_flashinfer(environment: Environment, arch: Arch) -> tuple[int, int]:
    """It asks nvcc for its version even when it has nothing to compile."""
    flashinfer = environment.packages.get(FLASHINFER)
    source = text_of(flashinfer.folder / "compilation_context.py") if flashinfer else ""
    gpu = rf"SM {arch.major}(?:\.x|\.?{arch.minor}\+?)"
    match = re.search(gpu + r" requires CUDA >= (\d+)\.(\d+)", source)
    return (int(match[1]), int(match[2])) if match else (0, 0)
