"""Reads from the tags in a wheel's file name which Python and which glibc the wheel needs."""

import re

# The glibc 2.N that each of the older manylinux names stands for.
LEGACY_MANYLINUX = {"manylinux1": 5, "manylinux2010": 12, "manylinux2014": 17}


def glibc_minor(file: str) -> int:
    """Return N for a wheel that needs glibc 2.N, or 0 if its name does not say."""
    named = [int(minor) for minor in re.findall(r"manylinux_2_(\d+)_", file)]
    named += [minor for name, minor in LEGACY_MANYLINUX.items() if f"{name}_" in file]
    return min(named, default=0)


def python_for(file: str, wanted: str) -> str:
    """Return `wanted` if the wheel installs on that CPython, and else the oldest that it does."""
    pythons, abis, _ = file.removesuffix(".whl").split("-")[-3:]
    minor, oldest = int(wanted.partition(".")[2]), []
    for kind, number in re.findall(r"(cp|py)3(\d*)", pythons):
        own = int(number or 0)
        if own == minor or (own < minor and (kind == "py" or "abi3" in abis)):
            return wanted
        oldest.append(own)
    return f"3.{min(oldest)}" if oldest else wanted
