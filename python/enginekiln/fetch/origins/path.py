"""Copies a wheel from a path on this machine into the download store."""

import shutil
from functools import partial
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch.origins.origin import Download, Origin
from enginekiln.fetch.pin import Pin


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    path = Path(pin.location or pin.file)
    if not path.is_file():
        raise InputError(f"there is no wheel {path}. Check the path.")
    return [Download(str(path), partial(shutil.copyfile, path))]


ORIGIN = Origin("path", "the path", _downloads, spec=r"(.*\.whl)", is_local=True)
