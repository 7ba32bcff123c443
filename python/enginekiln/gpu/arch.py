"""Parses the names of GPU architectures, and finds their vendor's backend."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from enginekiln.base.errors import InputError, UsageError
from enginekiln.gpu.amd import Amd
from enginekiln.gpu.backend import Arch, Archs, Backend, Container, Gpu
from enginekiln.gpu.nvidia import Nvidia

__all__ = ["Arch", "Archs"]

BACKENDS: dict[str, Backend] = {each.vendor: each for each in (Nvidia(), Amd())}
DEFAULT_VENDOR = "nvidia"
EXAMPLES = "sm75, sm120 or gfx1201"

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
    archs = tuple(sorted(set(map(parse_arch, words))))
    if len(set(map(_backend_of, archs))) > 1:
        raise UsageError(
            f"{text} names GPUs of two vendors. Build for each from a base of its own."
        )
    return archs


def _backend_of(arch: Arch) -> Backend:
    return next(backend for backend in BACKENDS.values() if backend.parse_arch(arch.name))


# The usual architectures. What is shared by all builds, such as a version, is worked out for these.
ARCHITECTURES = parse_archs(" ".join(_listed["SUPPORTED"][DEFAULT_VENDOR]))
USUAL = {DEFAULT_VENDOR: ARCHITECTURES, "amd": parse_archs("gfx942 gfx1100 gfx1151 gfx1201")}
# For examples, and for a command that must choose one with no GPU to go by.
TYPICAL = {DEFAULT_VENDOR: parse_arch("sm120"), "amd": parse_arch("gfx1201")}


def with_usual(archs: Archs) -> Archs:
    """Return these architectures together with the usual ones of their vendor."""
    return tuple(sorted({*USUAL[backend_of(archs).vendor], *archs}))


def format_archs(archs: Archs, separator: str = ",") -> str:
    """Join the names of architectures."""
    return separator.join(map(str, archs))


def backend_of(archs: Archs) -> Backend:
    """Return the backend of the vendor that these architectures share, or the default one."""
    (backend,) = set(map(_backend_of, archs)) or {BACKENDS[DEFAULT_VENDOR]}
    return backend


def backend_named_in(version: str) -> Backend | None:
    """Return the backend that a package's version names, as 1.0+cu129 and 1.0+rocm721 do."""
    return next((backend for backend in BACKENDS.values() if backend.is_named_in(version)), None)


def require_vendor(backend: Backend | None, archs: Archs, base: str) -> None:
    """Refuse architectures of another vendor than the one that a base is built for, if any."""
    if backend and (wanted := backend_of(archs)) is not backend:
        raise InputError(
            f"{base} is built for {backend.platform}, and has no GPU code for {archs[0]}, which "
            f"needs {wanted.platform}. Name a base for {wanted.platform}, or give --arch a GPU "
            f"such as {TYPICAL[backend.vendor]}."
        )


def gpu_code(library: bytes | bytearray, source: str) -> list[Container]:
    """List every vendor's GPU code in a library. `source` names the library in errors."""
    return [found for backend in BACKENDS.values() for found in backend.containers(library, source)]


def serving_gpus(backend: Backend | None) -> list[Gpu]:
    """List the GPUs of this machine that a build is for, unless the user names others.

    They are those of the base's `backend`, because many machines with an NVIDIA card also have AMD
    graphics in their CPU. For a base that suits any vendor, the first one that has GPUs counts.
    """
    backends = [backend] if backend else BACKENDS.values()
    return list(next(filter(None, (each.serving_gpus() for each in backends)), ()))


def archs_of(gpus: Iterable[Gpu]) -> Archs:
    """Return the architectures of some GPUs."""
    return tuple(sorted({parse_arch(gpu.arch) for gpu in gpus}))
