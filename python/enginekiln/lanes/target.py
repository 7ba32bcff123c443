"""Defines a target: the CPU, Python, glibc, CUDA version and GPUs that a build is for."""

from collections.abc import Iterable
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.gpu.arch import ARCHITECTURES, USUAL, Arch, backend_of
from enginekiln.gpu.backend import Backend
from enginekiln.lanes.platforms import find_platform
from enginekiln.lanes.platforms.platform import Toolchain
from enginekiln.wheels.tags import glibc_minor

# The version of the Python that third_party/toolchains pins.
DEFAULT_PYTHON = "3.12"
# The modules that we add to a wheel need Python 3.10.
_TOO_OLD_PYTHONS = [f"3.{minor}" for minor in range(10)]


class Target(NamedTuple):
    cpu: str = DEFAULT_CPU
    python: str = DEFAULT_PYTHON
    cuda: str = ""  # The runtime's CUDA version, such as 13.0. Empty until it is locked.
    archs: tuple[Arch, ...] = ARCHITECTURES
    newer_glibc: str = ""  # Such as 2.35, if a wheel needs a newer one than is usual for the CPU.

    def with_glibc_of(self, files: Iterable[str]) -> "Target":
        """Return this target with the oldest glibc on which all of these wheels install."""
        usual = int(find_platform(self.cpu).glibc.partition(".")[2])
        needed = max(map(glibc_minor, files), default=0)
        return self._replace(newer_glibc=f"2.{needed}" if needed > usual else "")

    def require_supported_python(self) -> None:
        if self.python in _TOO_OLD_PYTHONS:
            raise InputError(
                f"a built wheel cannot be imported on Python {self.python}. Give --python "
                "3.10 or later, to `pin` if this is a lane."
            )

    def on(self, *archs: Arch) -> "Target":
        """Return this target for other GPU architectures."""
        return self._replace(archs=archs)

    def for_vendor(self, backend: Backend | None) -> "Target":
        """Return this target for a vendor's usual GPUs, unless it is for that vendor already."""
        return self.on(*USUAL[backend.vendor]) if backend and backend is not self.backend else self

    @property
    def backend(self) -> Backend:
        """The backend of the GPUs' vendor."""
        return backend_of(self.archs)

    @property
    def arch(self) -> Arch:
        """The only architecture, for steps that handle one at a time."""
        (arch,) = self.archs
        return arch

    @property
    def suffix(self) -> str:
        """The suffix of Bazel's targets for this CPU."""
        return "" if self.cpu == DEFAULT_CPU else f"_{self.cpu}"

    @property
    def glibc(self) -> str:
        return self.newer_glibc or find_platform(self.cpu).glibc

    @property
    def toolchain(self) -> Toolchain | None:
        """The pinned compilers, or None if none fit this CPU, vendor and major version of CUDA."""
        found = find_platform(self.cpu).toolchain if self.backend.changes_libraries else None
        return found if found and found.cuda.startswith(self.cuda.partition(".")[0]) else None

    @property
    def wheel_platform(self) -> str:
        """The platform tag of a wheel with libraries that we compiled."""
        assert self.toolchain
        return f"{self.toolchain.manylinux}_{self.cpu}"

    def __str__(self) -> str:
        glibc = f" with glibc {self.newer_glibc}" if self.newer_glibc else ""
        return f"CPython {self.python} on Linux {self.cpu}{glibc}"
