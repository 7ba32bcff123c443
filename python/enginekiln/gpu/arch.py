"""Lists the supported GPU architectures, parses their names, and finds their vendor's backend."""

import re
from pathlib import Path
from typing import Any

from enginekiln.base.errors import UsageError
from enginekiln.gpu.backend import Arch, Archs, Backend, Container, Gpu
from enginekiln.gpu.nvidia import Nvidia

__all__ = ["Arch", "Archs"]

BACKENDS: dict[str, Backend] = {"nvidia": Nvidia()}

# Bazel needs the list before it can run any Python, so the file is Starlark that Python runs too.
_listed: dict[str, Any] = {}
exec(Path(__file__).with_name("architectures.bzl").read_bytes(), _listed)
_BACKEND_OF = {
    arch: BACKENDS[vendor]
    for vendor, names in _listed["SUPPORTED"].items()
    for arch in filter(None, map(BACKENDS[vendor].parse_arch, names))
}
ARCHITECTURES = tuple(_BACKEND_OF)
REQUIRED_CPU: dict[str, str] = _listed["REQUIRED_CPU"]


def parse_arch(text: str) -> Arch:
    """Read a supported architecture, such as `sm120`, `sm_120`, `120` or `12.0`."""
    for backend in BACKENDS.values():
        if (arch := backend.parse_arch(text.strip().lower())) and arch in ARCHITECTURES:
            return arch
    known = format_archs(ARCHITECTURES, " ")
    raise UsageError(f"unknown architecture {text!r}. Choose one of: {known}")


def parse_archs(text: str) -> Archs:
    """Read one architecture, or a list such as `sm89,sm120`, whose order does not matter."""
    words = re.split(r"[\s,;]+", text.strip(" ,;"))
    return tuple(sorted(set(map(parse_arch, words))))


def format_archs(archs: Archs, separator: str = ",") -> str:
    """Join the names of architectures."""
    return separator.join(map(str, archs))


def backend_of(archs: Archs) -> Backend:
    """Return the backend of the vendor that these architectures share."""
    (backend,) = {_BACKEND_OF[arch] for arch in archs}
    return backend


def gpu_code(library: bytes | bytearray, source: str) -> list[Container]:
    """List every vendor's GPU code in a library. `source` names the library in errors."""
    return [found for backend in BACKENDS.values() for found in backend.containers(library, source)]


def visible_gpus() -> list[Gpu]:
    """List the GPUs of every vendor that this process may use."""
    return [gpu for backend in BACKENDS.values() for gpu in backend.visible_gpus()]


def supported_archs(gpus: list[Gpu]) -> Archs:
    """Return the architectures of those GPUs that we build for."""
    found = {gpu.arch for gpu in gpus}
    return tuple(sorted(arch for arch in ARCHITECTURES if str(arch) in found))
