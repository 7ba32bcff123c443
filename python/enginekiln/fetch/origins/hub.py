"""A Hugging Face model, at the commit that is the pin's version."""

import os

from enginekiln.fetch.origins.origin import Origin, Source
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client


def _sources(pin: Pin, _: list[str]) -> list[Source]:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return [Source(pip_client().transport, f"{hub}/{pin.model}/resolve/{pin.version}/{pin.file}")]


ORIGIN = Origin("hub", "HF_ENDPOINT", _sources)
