"""What a base that no one published was made from: a source tree, or an install."""

from enginekiln.base import document
from enginekiln.fetch.pin import ANCESTRY
from enginekiln.wheels.manifest import Upstream
from enginekiln.wheels.wheel import Wheel


def read(wheel: Wheel) -> list[Upstream] | None:
    """None for a published wheel, and empty for a copy of an install."""
    if (name := f"{wheel.dist_info}/{ANCESTRY}") not in wheel:
        return None
    return document.parse(
        bytes(wheel.read(name)), name, lambda fields: [Upstream(**x) for x in fields["upstream"]]
    )


def render(sources: list[Upstream]) -> bytes:
    return document.render({"upstream": [item._asdict() for item in sources]})
