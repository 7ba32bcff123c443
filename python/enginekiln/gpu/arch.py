"""The GPU architectures that wheels are built for."""

import re
from typing import NamedTuple

from enginekiln.base.errors import UsageError


class Arch(NamedTuple):
    major: int
    minor: int

    @classmethod
    def from_number(cls, number: int) -> "Arch":
        return cls(*divmod(number, 10))

    def __str__(self) -> str:
        return f"sm{self.major}{self.minor}"


Archs = tuple[Arch, ...]
ARCHITECTURES = tuple(map(Arch.from_number, (80, 86, 89, 90, 100, 120, 121)))


def parse_arch(text: str) -> Arch:
    """Read `sm120`, `sm_120`, `120` or `12.0`."""
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.strip().lower())
    if match and (arch := Arch(int(match[1]), int(match[2]))) in ARCHITECTURES:
        return arch
    known = " ".join(map(str, ARCHITECTURES))
    raise UsageError(f"unknown architecture {text!r}. Choose one of: {known}")


def parse_archs(text: str) -> Archs:
    """Read one, or a list such as `sm89,sm120`, whose order does not matter."""
    words = re.split(r"[\s,;]+", text.strip(" ,;"))
    return tuple(sorted(set(map(parse_arch, words))))


def spelled(archs: Archs, joint: str = ",") -> str:
    return joint.join(map(str, archs))
