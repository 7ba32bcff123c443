"""A wheel on this machine."""

from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.origin import Origin, Source
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.transport import Transport


def _sources(pin: Pin, _: list[str]) -> list[Source]:
    path = Path(pin.location or pin.file)
    if not path.is_file():
        raise InputError(f"there is no wheel {path}. Check the path.")
    return [Source(Transport({}), path.resolve().as_uri())]


ORIGIN = Origin("path", "the path", _sources, spec=r"(.*\.whl)", is_local=True)
