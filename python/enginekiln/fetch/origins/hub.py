"""Downloads a file of a Hugging Face model. The pin's version is the model's commit."""

import os
from collections.abc import Mapping

from enginekiln.fetch.origins.origin import Download, Origin
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.pip_client import pip_client


def hub_url(variables: Mapping[str, str]) -> str:
    return variables.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    url = f"{hub_url(os.environ)}/{pin.model}/resolve/{pin.version}/{pin.file}"
    return [Download.over(pip_client().transport, url, pin)]


ORIGIN = Origin("hub", "HF_ENDPOINT", _downloads)
