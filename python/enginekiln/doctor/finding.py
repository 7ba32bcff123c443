"""The record of one problem that the doctor found, or of a check that it could not make."""

from typing import NamedTuple


class Finding(NamedTuple):
    level: str  # "error", "warning" or "note".
    check: str  # One of the names in docs/doctor.md. Users' scripts read them, so keep them.
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.level}: {self.problem}\n  Fix: {self.fix}"
