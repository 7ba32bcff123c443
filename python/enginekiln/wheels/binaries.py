"""Finds the major version of CUDA that a wheel's libraries were built for."""

import re

from enginekiln.gpu import elf
from enginekiln.gpu.elf import is_library
from enginekiln.wheels.wheel import Wheel


def cuda_major_of(wheel: Wheel) -> int | None:
    """Read it from a version such as 1.0+cu129, or from a library that links libcudart."""
    if named := re.search(r"[+.]cu(\d\d)\d\b", wheel.name.version):
        return int(named[1])
    for name in sorted(filter(is_library, wheel.names), key=lambda n: wheel.member(n).size):
        try:
            needed = " ".join(elf.dynamic_needs(wheel.read(name)).libraries)
        except ValueError:
            continue
        if linked := re.search(r"libcudart[\w-]*\.so\.(\d+)", needed):
            return int(linked[1])
    return None
