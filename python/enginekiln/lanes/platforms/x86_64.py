"""Describes Linux on 64-bit Intel and AMD CPUs."""

from enginekiln.lanes.platforms.platform import Platform, Toolchain

_TOOLCHAIN = Toolchain(loader="ld-linux-x86-64.so.2", lock="gcc")
PLATFORM = Platform("x86_64", glibc="2.34", toolchain=_TOOLCHAIN)
