"""Describes Linux on 64-bit Intel and AMD CPUs."""

from enginekiln.lanes.platforms.platform import Platform, Toolchain

PLATFORM = Platform(
    "x86_64",
    glibc="2.34",
    toolchain=Toolchain(
        cuda="13.0", manylinux="manylinux_2_28", loader="ld-linux-x86-64.so.2", lock="gcc"
    ),
)
