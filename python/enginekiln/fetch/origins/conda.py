"""Downloads conda packages from conda-forge, or from the mirror that .condarc names."""

from enginekiln.fetch.conda_client import conda_client
from enginekiln.fetch.origins.origin import Download, Origin
from enginekiln.fetch.pin import Pin


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    conda = conda_client()
    urls = (f"{channel}/{pin.subdir}/{pin.file}" for channel in conda.channel_urls)
    return [Download.over(conda.transport, url, pin) for url in urls]


ORIGIN = Origin("conda", "your .condarc", _downloads)
