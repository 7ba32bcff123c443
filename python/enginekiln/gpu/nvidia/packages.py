"""Knows NVIDIA's Python packages: which is the CUDA runtime, and which must match its version."""

import re
from collections.abc import Iterable, Mapping

from enginekiln.base.errors import InputError
from enginekiln.gpu.backend import Toolkit

_RUNTIME = "nvidia-cuda-runtime"
# Before CUDA 13, this package's name ended in the major version. If a lock has two of these, torch
# uses the older one.
_RUNTIMES = (f"{_RUNTIME}-cu11", f"{_RUNTIME}-cu12", _RUNTIME)
_COMPILER = ("nvidia-cuda-nvcc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm")
# These packages share the toolkit's version. CCCL refuses a compiler and headers that differ.
_TOOLKIT = (*_COMPILER, "nvidia-cuda-nvrtc", "nvidia-cuda-cupti", "nvidia-nvjitlink", "nvidia-nvtx")
_TORCH_LIBRARIES = ("nvidia-cusolver", "nvidia-nccl")
# For each major version of CUDA, how the address of PyTorch's own index ends.
_TORCH_INDEXES = {"11": "/whl/cu118", "12": "/whl/cu128", "13": "/whl/cu130"}


def _runtime_name(versions: Mapping[str, str]) -> str:
    return next(filter(versions.__contains__, _RUNTIMES), "")


def runtime_version(versions: Mapping[str, str]) -> str:
    """Return the major and minor version of torch's CUDA runtime."""
    return ".".join(versions.get(_runtime_name(versions), "").split(".")[:2])


def name_suffix(version: str) -> str:
    """Return how a package's name ends if it is for this version of CUDA, such as `-cu13`."""
    return version and f"-cu{version.partition('.')[0]}"


def needed_major(version: str, linked: Iterable[str]) -> str:
    """Read CUDA's major version from one such as 1.0+cu129, or from the name of a libcudart."""
    if named := re.search(r"[+.]cu(\d\d)\d\b", version):
        return named[1]
    found = (re.match(r"libcudart[\w-]*\.so\.(\d+)", name) for name in linked)
    return next((match[1] for match in found if match), "")


def toolkit(versions: Mapping[str, str], base: str, linked: Iterable[str]) -> Toolkit:
    """Hold nvcc and the other CUDA packages at the version of torch's CUDA runtime."""
    name, series = _runtime_name(versions), f"{runtime_version(versions)}.*"
    if name and (major := needed_major(base, linked)) and not series.startswith(f"{major}."):
        raise InputError(
            f"the base is built for CUDA {major}, and the indexes give it {name} "
            f"{versions[name]}. Give --index the one that has torch's builds for CUDA {major}."
        )
    if name != _RUNTIME:  # No index has nvcc for CUDA 11 or 12.
        return Toolkit()
    runtime = f"{name}=={versions[name]}"
    return Toolkit(
        _COMPILER,
        [runtime, *(f"{package}=={series}" for package in _TOOLKIT)],
        f"The release needs {runtime}, and CUDA's packages work only as one set, so each must be "
        f"{series}. Pin another release.",
    )


def has_torch_libraries(versions: Mapping[str, str]) -> bool:
    """Say whether the libraries that torch's CUDA builds require are locked, for such a build."""
    has_all = all(any(name.startswith(own) for name in versions) for own in _TORCH_LIBRARIES)
    return has_all and not _is_for_another_device(versions["torch"])


def _is_for_another_device(version: str) -> bool:
    return bool(re.search(r"\+(cpu|rocm|xpu)", version))


def torch_advice(versions: Mapping[str, str], base: str, build: str) -> str:
    """Name the index to use, if the locked torch was built without CUDA."""
    if not (re.search(r"(?m)^cuda\b.*= *None", build) or _is_for_another_device(versions["torch"])):
        return ""
    major = needed_major(base, ()) or versions.get("cuda-python", "").partition(".")[0]
    index = _TORCH_INDEXES.get(major) or " or ".join(list(_TORCH_INDEXES.values())[1:])
    return (
        "has no CUDA, so the engine would see no GPU. Give `enginekiln pin` PyTorch's own index "
        f"of CUDA builds with --index. It is the one whose address ends in {index}."
    )
