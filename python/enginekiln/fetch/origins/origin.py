"""How to get a pinned file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from enginekiln.fetch.pin import Pin


class Getter(Protocol):
    """A `Transport`, or what makes a file where there is none to download."""

    def download(self, url: str, path: Path, name: str) -> None: ...


class Source(NamedTuple):
    transport: Getter
    url: str


class Wanted(NamedTuple):
    """What a SPEC may mean, where its place holds several things."""

    engines: Sequence[str]
    companions: Sequence[str]
    cpu: str


class Origin(NamedTuple):
    name: str
    settings: str  # What to check when no source has the file.
    # The places to try, in order. It adds those that it cannot read to the list of failures.
    sources: Callable[[Pin, list[str]], Iterable[Source]]
    spec: str = ""  # A pattern for the SPECs that name something here. Its one group says where.
    # The pin for that group. Without one, the group is its `location`, and ends in a wheel's name.
    identify: Callable[[str, Wanted], Pin] | None = None
    is_local: bool = False  # Its locations are paths, which a lane holds relative to its workspace.
    is_source_tree: bool = False  # Its pins' `version` only tells one tree from another.
    # For a copy of an install: the version of each package beside it.
    neighbours: Callable[[Pin], Mapping[str, str]] | None = None
