"""Packs a source folder on this machine as a zip, so that its present content can be pinned."""

import os
from functools import partial
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch import source_tree, store
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import Pin


def _existing(location: str) -> Path:
    if not (root := Path(location)).is_dir():
        raise InputError(f"there is no folder {root}. Check the path.")
    return root


def _downloads(pin: Pin, _: list[str]) -> list[Download]:
    root = _existing(str(pin.location))
    return [Download(str(root), partial(pack, root)) for pack in source_tree.FORMS]


def _identify(folder: str, _: PackageQuery) -> Pin:
    root = _existing(os.path.abspath(folder))
    digest = store.add(partial(source_tree.pack, root))
    pin = Pin("source", f"d{digest[:12]}", "source.zip", digest)
    return pin._replace(origin=ORIGIN.name, location=str(root))


ORIGIN = Origin(
    "folder",
    "whether the folder has changed since; if so, pin it again",
    _downloads,
    spec=r"(\.\.?|\.{0,2}/.*|.+/)",
    identify=_identify,
    is_local=True,
    is_source_tree=True,
)
