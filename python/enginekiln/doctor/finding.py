"""One thing that is wrong, or could not be checked."""

from typing import NamedTuple


class Finding(NamedTuple):
    level: str  # "error", "warning" or "note".
    check: str  # The guide lists them. Scripts read them, so none is renamed.
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.level}: {self.problem}\n  Fix: {self.fix}"
