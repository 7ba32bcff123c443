"""Reports what `check` and `extensions` print: how patches fit, and what can be compiled."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from enginekiln.base.reporting import abridged
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.mismatch import Mismatch
from enginekiln.patches.series import Patch
from enginekiln.steps.plan import Plan, make_plan
from enginekiln.wheels.manifest import Rebuilt

_STATUS_WORDS = {
    "applies": ("fits as it is", "fit as they are"),
    "merged": ("fits after a merge", "fit after a merge"),
    "refreshed": ("is a newer revision", "are newer revisions"),
    "upstreamed": ("is in the release already", "are in the release already"),
    "conflict": ("does not fit", "do not fit"),
}


class Verdict(NamedTuple):
    """How one patch fits a release. Its fields are those of `steps.plan.Outcome`."""

    patch: str
    status: str  # A key of `_STATUS_WORDS`.
    mismatches: tuple[Mismatch, ...] = ()
    left_out: Mapping[str, str] = {}
    compiled: tuple[str, ...] = ()
    ways: Mapping[str, list[Rebuilt]] = {}

    def fields(self) -> dict[str, object]:
        """Return the verdict as `--json` prints it."""
        return {
            "name": self.patch,
            "status": self.status,
            "mismatches": [mismatch._asdict() for mismatch in self.mismatches],
            "left_out": self.left_out,
            "compiled": self.compiled,
            "ways": {path: [way._asdict() for way in ways] for path, ways in self.ways.items()},
        }

    def __str__(self) -> str:
        details = abridged([line for item in self.mismatches for line in str(item).splitlines()])
        details += [f"{path} is left out: {reason}" for path, reason in self.left_out.items()]
        details += [f"{path}: {way}" for path, ways in self.ways.items() for way in ways]
        return "\n  ".join([f"{self.status:<10} {self.patch}", *details])


def summary(verdicts: Sequence[Verdict]) -> str:
    """Count the patches of each status, as in `3 patches: 2 fit as they are, 1 does not fit`."""
    counts = Counter(verdict.status for verdict in verdicts)
    parts = [
        f"{counts[status]} {several if counts[status] > 1 else one}"
        for status, (one, several) in _STATUS_WORDS.items()
        if counts[status]
    ]
    return f"{len(verdicts)} patch{'es' * (len(verdicts) != 1)}: {', '.join(parts)}"


class ExtensionReport(NamedTuple):
    """Whether one extension module of a release can be compiled."""

    name: str
    sources: int
    compiled: bool  # Whether the patches reach it.
    obstacle: str | None  # Why it cannot be compiled whole.
    lacks: list[str]  # What a whole compile would lack of upstream's library.

    def __str__(self) -> str:
        state = "is compiled for the patches" if self.compiled else "can be compiled"
        if self.obstacle:
            return f"{self.name} {state}, but not whole: {self.obstacle}"
        return f"{self.name} {state}" + "".join(f"; whole, it is {part}" for part in self.lacks)


def _plan(spec: Spec, patches: list[Patch], list_extensions: bool = False) -> Plan:
    """Make a plan whose outcomes can be read, though the release's files are closed again."""
    with open_release(spec.release) as base:
        return make_plan(base, patches, spec.target, list_extensions=list_extensions)


def check_series(spec: Spec, patches: list[Patch], prefix: str = "") -> list[Verdict]:
    """Report how each patch fits. `prefix` goes before the names of a companion's patches."""
    plan = _plan(spec, patches)
    plan.tree.source.removed_members(spec.packages)  # Refuses what a build would.
    return [
        Verdict(prefix + o.patch.name, o.status, o.mismatches, o.left_out, o.compiled, o.ways)
        for o in plan.outcomes
    ]


def list_extensions(spec: Spec, patches: list[Patch]) -> list[ExtensionReport]:
    """Report which of the release's extensions can be compiled, and which the patches reach."""
    plan = _plan(spec, patches, list_extensions=True).accepted()
    return [
        ExtensionReport(e.name, e.sources, e.name in plan.stale, e.obstacle, [*map(str, e.missing)])
        for e in (plan.native.extensions if plan.native else ())
    ]


def patched_requirements(spec: Spec, patches: list[Patch]) -> list[str]:
    """List the requirements that a series adds or changes, leaving out patches that do not fit.

    A source tree whose native changes cannot be compiled is refused.
    """
    changed = _plan(spec, patches).requirements if patches or spec.release.source else {}
    return [line for lines in changed.values() for line in lines]
