"""Reports a plan: how each patch fits, and which extensions can be compiled."""

from collections.abc import Mapping
from typing import NamedTuple

from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.patches.mismatch import Mismatch
from enginekiln.patches.series import Patch
from enginekiln.steps.plan import Plan, make_plan
from enginekiln.wheels.manifest import Rebuilt


class Verdict(NamedTuple):
    patch: str
    status: str  # "applies", "merged", "upstreamed" or "conflict".
    mismatches: tuple[Mismatch, ...] = ()
    left_out: Mapping[str, str] = {}
    compiled: tuple[str, ...] = ()
    ways: Mapping[str, list[Rebuilt]] = {}

    def fields(self) -> dict[str, object]:
        return {
            "name": self.patch,
            "status": self.status,
            "mismatches": [mismatch._asdict() for mismatch in self.mismatches],
            "left_out": self.left_out,
            "compiled": self.compiled,
            "ways": {path: [way._asdict() for way in ways] for path, ways in self.ways.items()},
        }

    def __str__(self) -> str:
        details = [line for item in self.mismatches for line in str(item).splitlines()]
        details += [f"{path} is left out: {reason}" for path, reason in self.left_out.items()]
        details += [f"{path}: {way}" for path, ways in self.ways.items() for way in ways]
        return "\n  ".join([f"{self.status:<10} {self.patch}", *details])


class Surveyed(NamedTuple):
    name: str
    sources: int
    compiled: bool  # Because a patch touches it.
    obstacle: str | None
    lacks: list[str]

    def __str__(self) -> str:
        state = "is compiled for the patches" if self.compiled else "can be compiled"
        if self.obstacle:
            return f"{self.name} {state}, but not whole: {self.obstacle}"
        return f"{self.name} {state}" + "".join(f"; whole, it is {part}" for part in self.lacks)


def plan_for(spec: Spec, patches: list[Patch], survey: bool = False) -> Plan:
    """For reading its verdicts. The release's files are closed again."""
    with open_release(spec.release) as base:
        return make_plan(base, patches, spec.target, list_extensions=survey)


def check_series(spec: Spec, patches: list[Patch], prefix: str = "") -> list[Verdict]:
    return [
        Verdict(
            prefix + step.patch.name,
            step.status,
            step.mismatches,
            step.left_out,
            step.compiled,
            step.ways,
        )
        for step in plan_for(spec, patches).outcomes
    ]


def survey(spec: Spec, patches: list[Patch]) -> list[Surveyed]:
    plan = plan_for(spec, patches, survey=True).accepted()
    return [
        Surveyed(e.name, e.sources, e.name in plan.stale, e.obstacle, list(map(str, e.missing)))
        for e in (plan.native.extensions if plan.native else ())
    ]


def patched_requirements(spec: Spec, patches: list[Patch]) -> list[str]:
    """Those that a series adds or changes, as far as it fits."""
    changed = plan_for(spec, patches).requirements if patches else {}
    return [line for lines in changed.values() for line in lines]
