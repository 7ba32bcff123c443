"""The report of a Dockerfile's import, which says what became of each instruction."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from enginekiln.importer.dockerfiles.parsing import Instruction, without_logins

CARRIED, NOT_NEEDED, LEFT = "carried over", "not needed", "left to you"
_SHOWN = 40  # Characters of an instruction.


@dataclass
class Entry:
    """The report's line for one instruction."""

    step: Instruction
    patches: list[Path] = field(default_factory=list)
    packages: dict[str, str | None] = field(default_factory=dict)  # None removes one.
    declared: list[str] = field(default_factory=list)  # Settings and files of the image.
    is_carried: bool = False  # Whether it is carried over in another way than these three.
    remarks: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # What the user must still do.

    @property
    def line(self) -> int:
        return self.step.start_line

    def explain(self, text: str) -> None:
        """Add a remark that needs no action."""
        self.remarks += [] if text in self.remarks else [text]

    def leave(self, text: str) -> None:
        """Add something that was not carried over, and is left to the user."""
        self.left += [] if text in self.left else [text]

    @property
    def status(self) -> str:
        if self.patches or self.packages or self.declared or self.is_carried:
            return CARRIED
        return LEFT if self.left else NOT_NEEDED

    @property
    def reason(self) -> str:
        overrides = [override or f"no {name}" for name, override in self.packages.items()]
        done = [*map(str, self.patches), *([f"locks {', '.join(overrides)}"] if overrides else [])]
        done += [f"the image gets {', '.join(self.declared)}"] if self.declared else []
        left = [f"{LEFT}: {text}" if self.status == CARRIED else text for text in self.left]
        return without_logins("; ".join([*done, *left, *self.remarks]))

    @property
    def instruction(self) -> str:
        return without_logins(" ".join(self.step.original.split()))

    def fields(self) -> dict[str, object]:
        packages = {
            name: override and without_logins(override) for name, override in self.packages.items()
        }
        return {
            "line": self.line,
            "instruction": self.instruction,
            "status": self.status,
            "reason": self.reason,
            "patches": self.patches,
            "packages": packages,
            "left": list(map(without_logins, self.left)),
        }

    def __str__(self) -> str:
        text = self.instruction
        shown = text if len(text) <= _SHOWN else f"{text[: _SHOWN - 3]}..."
        line = f"{self.line:>4}  {self.status:<12}  {shown}  ({self.reason})"
        return re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", line)
