"""The machines that a wheel and its runtime are for."""

from typing import NamedTuple

from enginekiln.base.host import DEFAULT_CPU
from enginekiln.gpu.arch import ARCHITECTURES, Arch, parse_archs
from enginekiln.lanes.platforms import find_platform
from enginekiln.lanes.platforms.platform import Toolchain

# The pinned interpreter's.
DEFAULT_PYTHON = "3.12"


class Target(NamedTuple):
    cpu: str = DEFAULT_CPU
    python: str = DEFAULT_PYTHON
    cuda: str = ""  # That of the runtime, such as 13.0, once it is locked.
    archs: tuple[Arch, ...] = ARCHITECTURES

    @classmethod
    def parse(cls, text: str) -> "Target":
        """As Bazel's rules write it: `x86_64/3.12/13.0/sm89,sm120`."""
        cpu, python, cuda, archs = text.split("/")
        return cls(cpu, python, cuda, parse_archs(archs))

    def on(self, *archs: Arch) -> "Target":
        return self._replace(archs=archs)

    @property
    def arch(self) -> Arch:
        """For the steps that serve one architecture."""
        (arch,) = self.archs
        return arch

    @property
    def suffix(self) -> str:
        """Ends the names of Bazel's targets."""
        return "" if self.cpu == DEFAULT_CPU else f"_{self.cpu}"

    @property
    def glibc(self) -> str:
        return find_platform(self.cpu).glibc

    @property
    def toolchain(self) -> Toolchain | None:
        """None too if the runtime is for another major version of CUDA."""
        found = find_platform(self.cpu).toolchain
        return found if found and found.cuda.startswith(self.cuda.partition(".")[0]) else None

    @property
    def wheel_platform(self) -> str:
        """The tag of the wheels that hold our own libraries."""
        assert self.toolchain
        return f"{self.toolchain.manylinux}_{self.cpu}"

    def __str__(self) -> str:
        return f"CPython {self.python} on Linux {self.cpu}"
