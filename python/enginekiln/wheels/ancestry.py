"""Records which files an unpublished base wheel was made from.

We make such a wheel from a source tree and a release's binaries, or from an installed package.
"""

from enginekiln.base import document
from enginekiln.fetch.pin import ANCESTRY
from enginekiln.wheels.manifest import Upstream
from enginekiln.wheels.wheel import Wheel


def read(wheel: Wheel) -> list[Upstream] | None:
    """Return the files that a wheel was made from.

    The result is None for a published wheel, and empty for a copy of an installed package.
    """
    if (name := f"{wheel.dist_info}/{ANCESTRY}") not in wheel:
        return None
    return document.parse(
        bytes(wheel.read(name)), name, lambda fields: [Upstream(**x) for x in fields["upstream"]]
    )


def render(sources: list[Upstream]) -> bytes:
    return document.render({"upstream": [item._asdict() for item in sources]})
