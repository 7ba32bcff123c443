"""Defines a platform: what enginekiln must know about Linux on one CPU."""

from typing import NamedTuple


class Toolchain(NamedTuple):
    """The pinned compilers for a CPU."""

    loader: str  # The dynamic loader's file name.
    lock: str  # The name of GCC's lock in third_party/toolchains.
    cuda: str = "13.0"
    manylinux: str = "manylinux_2_28"  # The policy that their libraries meet, by auditwheel's name.


class Platform(NamedTuple):
    name: str  # As in wheels' tags, and `uname -m`.
    glibc: str  # The oldest for which the engines' runtimes have wheels.
    toolchain: Toolchain | None = None  # Without one, nothing is compiled or prebuilt.
    uv_name: str = ""  # uv's --python-platform, if uv has no manylinux name for this CPU.
