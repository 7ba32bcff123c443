"""Parses the names of GPU architectures, and finds their vendor's backend."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enginekiln.base.errors import UsageError
from enginekiln.gpu.backend import Arch, Archs, Backend, Container, Gpu
from enginekiln.gpu.nvidia import Nvidia

__all__ = ["Arch", "Archs"]

BACKENDS: dict[str, Backend] = {"nvidia": Nvidia()}
EXAMPLES = "sm75, sm90 or sm120"

# Bazel needs the list before it can run any Python, so the file is Starlark that Python runs too.
_listed: dict[str, Any] = {}
exec(Path(__file__).with_name("architectures.bzl").read_bytes(), _listed)
REQUIRED_CPU: dict[str, str] = _listed["REQUIRED_CPU"]


def parse_arch(text: str) -> Arch:
    """Read an architecture, such as `sm120`, `sm_120`, `120` or `12.0`.

    Any well-formed name is taken. Only a base's libraries can tell whether it has code for that.
    """
    for backend in BACKENDS.values():
        if arch := backend.parse_arch(text.strip().lower()):
            return arch
    raise UsageError(f"unknown architecture {text!r}. Name one like {EXAMPLES}")


def parse_archs(text: str) -> Archs:
    """Read one architecture, or a list such as `sm89,sm120`, whose order does not matter."""
    words = re.split(r"[\s,;]+", text.strip(" ,;"))
    return tuple(sorted(set(map(parse_arch, words))))


# The usual architectures. What is shared by all builds, such as a version, is worked out for these.
ARCHITECTURES = parse_archs(" ".join(_listed["SUPPORTED"]["nvidia"]))


def with_usual(archs: Archs) -> Archs:
    """Return the usual architectures together with these."""
    return tuple(sorted({*ARCHITECTURES, *archs}))


def format_archs(archs: Archs, separator: str = ",") -> str:
    """Join the names of architectures."""
    return separator.join(map(str, archs))


def backend_of(archs: Archs) -> Backend:
    """Return the backend of the vendor that these architectures share."""
    (backend,) = {
        each for arch in archs for each in BACKENDS.values() if each.parse_arch(arch.name)
    }
    return backend


def gpu_code(library: bytes | bytearray, source: str) -> list[Container]:
    """List every vendor's GPU code in a library. `source` names the library in errors."""
    return [found for backend in BACKENDS.values() for found in backend.containers(library, source)]


def visible_gpus() -> list[Gpu]:
    """List the GPUs of every vendor that this process may use."""
    return [gpu for backend in BACKENDS.values() for gpu in backend.visible_gpus()]


def archs_of(gpus: Iterable[Gpu]) -> Archs:
    """Return the architectures of some GPUs."""
    return tuple(sorted({parse_arch(gpu.arch) for gpu in gpus}))
