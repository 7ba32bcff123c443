"""What a user asks of a lane's runtime: packages to add, replace or remove."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from enginekiln.base.errors import InputError, UsageError
from enginekiln.engines import package_name
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.specs import origin_of_spec, pin_at

# A requirement for the resolver to meet, one wheel, or None for a package that is removed.
Wish = str | Pin | None


class OverrideEdits(NamedTuple):
    overrides: Mapping[str, Wish] = {}
    forgotten: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls, added: Iterable[str], removed: Iterable[str], reset: Iterable[str]
    ) -> "OverrideEdits":
        wishes: dict[str, Wish] = dict(map(_wish, added))
        for name in map(package_name, removed):
            if wishes.setdefault(name):
                raise UsageError(f"{name} is both asked for and removed. Choose one.")
        return cls(wishes, tuple(map(package_name, reset)))

    def over(self, lane: Lane | None) -> dict[str, Wish]:
        """With the lane's own wishes."""
        wishes: dict[str, Wish] = {}
        for name, text in lane.packages.items() if lane else ():
            wishes[name] = lane.pin_of(name) if lane and text and text.endswith(".whl") else text
        kept = {name: wish for name, wish in wishes.items() if name not in self.forgotten}
        return dict(sorted({**kept, **self.overrides}.items()))


def format_overrides(wishes: Mapping[str, Wish]) -> dict[str, str | None]:
    return {name: wish.file if isinstance(wish, Pin) else wish for name, wish in wishes.items()}


def _wish(text: str) -> tuple[str, Wish]:
    # pip's own form, NAME @ URL.
    address = text.partition("@")[2].strip() if "://" not in text.partition("@")[0] else text
    if place := origin_of_spec(address if "://" in address else text):
        if place[0].is_source_tree:
            raise InputError(
                "a runtime holds only wheels, and building one runs the package's code. Build it "
                "with `pip wheel --no-deps`, and name that file. To change a locked package's "
                "Python, `enginekiln import LANE/PACKAGE` takes a diff."
            )
        pin = pin_at(*place)
        return pin.name, pin
    try:
        need = Requirement(text)
    except InvalidRequirement:
        raise UsageError(
            "write --with like NAME, NAME==VERSION, or a wheel's path or URL"
        ) from None
    if need.marker or need.url:
        raise UsageError(f"--with takes {need.name} with extras and versions, and nothing more")
    need.name = package_name(need.name)
    return need.name, str(need)
