"""conda-forge, wherever the user's .condarc says it is."""

from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.origins.origin import Origin, Source
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import load_conda_libraries


def _sources(pin: Pin, _: list[str]) -> list[Source]:
    conda = conda_client(load_conda_libraries)
    return [Source(conda.transport, f"{url}/{pin.subdir}/{pin.file}") for url in conda.channel_urls]


ORIGIN = Origin("conda", "your .condarc", _sources)
