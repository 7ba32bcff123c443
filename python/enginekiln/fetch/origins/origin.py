"""Defines an origin: a kind of place that pinned files come from, such as an index or git."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import Transport


class Download(NamedTuple):
    """One way to get a file."""

    url: str  # Or another description of the place, for messages.
    write: Callable[[Path], object]  # Writes the file to the given path.

    @classmethod
    def over(cls, transport: Transport, url: str, pin: Pin) -> "Download":
        return cls(url, partial(transport.download, url, name=pin.file))


class PackageQuery(NamedTuple):
    """The packages to look for in a place that holds several, such as an image."""

    engines: Sequence[str]
    companions: Sequence[str]
    cpu: str


class Origin(NamedTuple):
    name: str  # As in a pin's field `origin`.
    advice: str  # What the user should check when the file cannot be fetched.
    # Yields the downloads to try, in order. It appends each unreadable place to the given list.
    downloads: Callable[[Pin, list[str]], Iterable[Download]]
    # Matches the command line's SPECs for this origin. Its one group is the location.
    spec: str = ""
    # Makes the pin for such a location. If it is None, the location ends in a wheel's file name.
    identify: Callable[[str, PackageQuery], Pin] | None = None
    is_local: bool = False  # Its locations are paths, which a lane holds relative to its workspace.
    is_source_tree: bool = False  # Its files are zips of source trees, and not wheels.
    # For a package that is copied from an install: returns the version of each package beside it.
    neighbours: Callable[[Pin], Mapping[str, str]] | None = None
