"""Where pinned files come from: one module for each kind of place."""

import functools

from enginekiln.base import registry
from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.origin import Origin
from enginekiln.fetch.pin import Pin

# A SPEC belongs to the last one that takes it.
_MODULES = ("index", "conda", "hub", "path")


@functools.cache
def origins() -> dict[str, Origin]:
    return registry.members(__name__, _MODULES, "ORIGIN")


def origin_of(pin: Pin) -> Origin:
    name = pin.origin or ("conda" if pin.subdir else "hub" if pin.model else "index")
    if name not in origins():
        raise InputError(
            f"the pin of {pin.file} has the origin {name!r}, which this enginekiln does not know. "
            "Upgrade enginekiln."
        )
    return origins()[name]
