"""The indexes and folders that pip is configured to use, and the one that a pin names."""

from collections.abc import Iterator

from enginekiln.fetch.origins.origin import Origin, Source
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client


def _sources(pin: Pin, failures: list[str]) -> Iterator[Source]:
    pip = pip_client().including([pin.location] if pin.location else [])
    for link in pip.links(pin.name, failures):
        if link.file == pin.file:
            yield Source(pip.transport, link.url)


ORIGIN = Origin("index", "`pip config list`", _sources)
