"""64-bit Arm, as in the DGX Spark and Grace."""

from enginekiln.gpu.arch import Arch
from enginekiln.lanes.platforms.platform import Platform

PLATFORM = Platform("aarch64", glibc="2.34", own_gpus=(Arch(12, 1),))
