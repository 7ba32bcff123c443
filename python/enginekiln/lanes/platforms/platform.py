"""What enginekiln must know of Linux on a CPU."""

from typing import NamedTuple


class Toolchain(NamedTuple):
    """What the pinned compilers make."""

    cuda: str
    manylinux: str  # The policy that their libraries meet, by auditwheel's name.
    loader: str
    lock: str  # GCC's, in third_party/toolchains.


class Platform(NamedTuple):
    name: str  # As in wheels' tags, and `uname -m`.
    glibc: str  # The oldest for which the engines' runtimes have wheels.
    toolchain: Toolchain | None = None  # Without one, nothing is compiled or prebuilt.
    uv_name: str = ""  # For its --python-platform, where it has no manylinux name for the CPU.
