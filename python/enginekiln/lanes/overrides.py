"""Parses a user's overrides of a lane's runtime: packages to add, replace or remove."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines import package_name
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.specs import origin_of_spec, pin_at

# A requirement for the resolver to meet, one wheel, or None for a package that is removed.
Override = str | Pin | None


class OverrideEdits(NamedTuple):
    """What `pin --with`, `--remove` and `--reset` change in a lane's overrides."""

    overrides: Mapping[str, Override] = {}
    reset: tuple[str, ...] = ()
    # Versions that this lock takes where the requirements allow. The lane does not record them.
    preferred: Mapping[str, str] = {}

    @classmethod
    def parse(
        cls, added: Iterable[str], removed: Iterable[str], reset: Iterable[str]
    ) -> "OverrideEdits":
        overrides: dict[str, Override] = {}
        for name, override in map(_parse_override, added):
            if overrides.setdefault(name, override) != override:
                raise UsageError(f"--with names {name} twice. Choose one.")
        for name in map(package_name, removed):
            if overrides.setdefault(name):
                raise UsageError(f"{name} is both asked for and removed. Choose one.")
        undone = tuple(map(package_name, reset))
        if both := overrides.keys() & undone:
            raise UsageError(f"{min(both)} is both changed and reset. Choose one.")
        return cls(overrides, undone)

    def over(self, lane: Lane | None) -> dict[str, Override]:
        """Apply these edits to a lane's overrides, and return the result by package name."""
        overrides: dict[str, Override] = {}
        for name, text in lane.packages.items() if lane else ():
            overrides[name] = lane.pin_of(name) if lane and text and text.endswith(".whl") else text
        remaining = {name: overrides[name] for name in overrides if name not in self.reset}
        return dict(sorted({**remaining, **self.overrides}.items()))


def format_overrides(overrides: Mapping[str, Override]) -> dict[str, str | None]:
    """Return the overrides as a lane's field `packages` holds them."""
    return {
        name: override.file if isinstance(override, Pin) else override
        for name, override in overrides.items()
    }


def _parse_override(text: str) -> tuple[str, Override]:
    """Parse the value of `--with`, and return its package's name and the override."""
    # Accept pip's form, NAME @ URL, too.
    address = text.partition("@")[2].strip() if "://" not in text.partition("@")[0] else text
    if located := origin_of_spec(address if "://" in address else text):
        if located.origin.is_source_tree:
            raise InputError(
                "a runtime holds only wheels, and building one runs the package's code. Build it "
                "with `pip wheel --no-deps`, and name that file. To change a locked package's "
                "Python, `enginekiln import LANE/PACKAGE` takes a diff."
            )
        pin = pin_at(located.origin, located.location)
        return pin.name, pin
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise UsageError(
            "write --with like NAME, NAME==VERSION, or a wheel's path or URL"
        ) from None
    if requirement.marker or requirement.url:
        raise UsageError(
            f"--with takes {requirement.name} with extras and versions, and nothing more"
        )
    requirement.name = package_name(requirement.name)
    return requirement.name, str(requirement)
