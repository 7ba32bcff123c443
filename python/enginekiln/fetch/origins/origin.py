"""How to get a pinned file."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import Transport


class Source(NamedTuple):
    transport: Transport
    url: str


class Origin(NamedTuple):
    name: str
    settings: str  # What to check when no source has the file.
    # The places to try, in order. It adds those that it cannot read to the list of failures.
    sources: Callable[[Pin, list[str]], Iterable[Source]]
    # A pattern for the SPECs that name a wheel here. Its one group is the pin's `location`,
    # which ends in the file's name.
    spec: str = ""
    portable: bool = True  # Whether a location means the same on other machines, so is recorded.
