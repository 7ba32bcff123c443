"""Lists the origins, the kinds of place that pinned files come from. Each has one module here."""

import functools
import os
from pathlib import Path

from enginekiln.base import plugins
from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.origin import Origin
from enginekiln.fetch.pin import Pin

_FOR_LOCKS = ("index", "conda", "hub", "image_file")
# A SPEC belongs to the last of these whose pattern matches it.
_FOR_SPECS = ("folder", "path", "url", "git", "install", "image")


@functools.cache
def origins() -> dict[str, Origin]:
    return plugins.load(__name__, _FOR_LOCKS + _FOR_SPECS, "ORIGIN")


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
    """Make a local pin's path absolute. A lane stores it relative to the workspace."""
    if not _is_local(pin):
        return pin
    return pin._replace(location=os.path.abspath(workspace / str(pin.location)))


def unanchored(pin: Pin, workspace: Path) -> Pin:
    """Make a local pin's path relative to the workspace, so that a lane can store it.

    A wheel outside the workspace loses its path, and other machines look for it on their index.
    """
    if not _is_local(pin):
        return pin
    relative = os.path.relpath(str(pin.location), workspace)
    if pin.origin == "path" and relative.startswith("../"):
        return pin._replace(origin=None, location=None)
    return pin._replace(location=relative)
