"""Describes Linux on 64-bit Arm, as in the DGX Spark and Grace."""

from enginekiln.lanes.platforms.platform import Platform, Toolchain

_TOOLCHAIN = Toolchain(loader="ld-linux-aarch64.so.1", lock="gcc_aarch64")
PLATFORM = Platform("aarch64", glibc="2.34", toolchain=_TOOLCHAIN)
