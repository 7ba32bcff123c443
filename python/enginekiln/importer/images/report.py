"""The report of an image's import: what became of each step, and what differences are left."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.reporting import abridged
from enginekiln.importer.change import listing
from enginekiln.importer.images.history import History, Step

SECRET = "it holds a secret, so it is not stored. Give it where you start the container"
_SHOWN = 50  # Characters of a step.


class Difference(NamedTuple):
    """One way in which the lane's image will not be like the imported one."""

    kind: str  # package, python, binary, setting, file or system.
    name: str
    how: str
    in_base: bool = False  # Whether the imported image has it from its base image.

    def __str__(self) -> str:
        return f"{self.name}: {self.how}"


@dataclass
class StepResult:
    """What the lane takes from one step's layer."""

    step: Step
    patches: list[Path] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    def fields(self) -> dict[str, object]:
        taken = {"patches": self.patches, "packages": self.packages, "files": self.files}
        return {"number": self.step.number, "text": self.step.text, **taken}

    def __str__(self) -> str:
        text = self.step.text or "a layer"
        shown = text if len(text) <= _SHOWN else f"{text[: _SHOWN - 3]}..."
        lists = {"": list(map(str, self.patches)), "locks ": self.packages, "adds ": self.files}
        taken = "; ".join(verb + listing(names) for verb, names in lists.items() if names)
        return f"{self.step.number:>4}  {shown}" + (f"  ({taken})" if taken else "")


class Report:
    """Collects the results while an import runs."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._results = {step.number: StepResult(step) for step in history.own_steps}
        self.settings: list[str] = []  # The names of those that the lane takes.
        self.differences: list[Difference] = []
        self.written: list[Path] = []

    def of_layer(self, layer: int) -> StepResult:
        step = self._history.step_of(layer)
        return self._results.setdefault(step.number, StepResult(step))

    @property
    def steps(self) -> list[StepResult]:
        return [self._results[number] for number in sorted(self._results)]

    def fields(self) -> dict[str, object]:
        return {
            "patches": [patch for result in self.steps for patch in result.patches],
            "written": self.written,
            "base_steps": self._history.base_steps,
            "steps": [result.fields() for result in self.steps],
            "settings": self.settings,
            "differences": [each._asdict() | {"text": str(each)} for each in self.differences],
        }

    def lines(self) -> Iterator[str]:
        return (line.encode(errors="replace").decode() for line in self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"The base image ends with step {self._history.base_steps}."
        yield from map(str, self.steps)
        if self.settings:
            yield f"The lane's image takes these settings: {', '.join(self.settings)}"
        own, bases = self._listed(in_base=False), self._listed(in_base=True)
        if bases:
            yield from ("The base image differs from the lane's:", *bases)
        if own:
            yield from ("These differences are left:", *own)
        else:
            yield "No other difference is left." if bases else "No difference is left."

    def _listed(self, in_base: bool) -> list[str]:
        """Abridge each kind on its own, so that a long list of files hides no package."""
        by_kind = defaultdict(list)
        for each in (each for each in self.differences if each.in_base == in_base):
            by_kind[each.kind].append(str(each))
        return [f"  {line}" for lines in by_kind.values() for line in abridged(lines)]
