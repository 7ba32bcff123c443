"""Where pinned files come from: one module for each kind of place."""

import functools
import os
from pathlib import Path

from enginekiln.base import plugins
from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.origin import Origin
from enginekiln.fetch.pin import Pin

# A SPEC belongs to the last one that takes it.
_MODULES = (
    "index",
    "conda",
    "hub",
    "folder",
    "path",
    "url",
    "git",
    "install",
    "image_file",
    "image",
)


@functools.cache
def origins() -> dict[str, Origin]:
    return plugins.load(__name__, _MODULES, "ORIGIN")


def origin_of(pin: Pin) -> Origin:
    name = pin.origin or ("conda" if pin.subdir else "hub" if pin.model else "index")
    if name not in origins():
        raise InputError(
            f"the pin of {pin.file} has the origin {name!r}, which this enginekiln does not know. "
            "Upgrade enginekiln."
        )
    return origins()[name]


def _is_local(pin: Pin) -> bool:
    return bool(pin.origin and pin.location and origin_of(pin).is_local)


def anchored(pin: Pin, workspace: Path) -> Pin:
    """A lane's pin as it is used."""
    if not _is_local(pin):
        return pin
    return pin._replace(location=os.path.abspath(workspace / str(pin.location)))


def unanchored(pin: Pin, workspace: Path) -> Pin:
    """A pin as a lane holds it. Other machines look for a wheel from elsewhere on their index."""
    if not _is_local(pin):
        return pin
    relative = os.path.relpath(str(pin.location), workspace)
    if pin.origin == "path" and relative.startswith("../"):
        return pin._replace(origin=None, location=None)
    return pin._replace(location=relative)
