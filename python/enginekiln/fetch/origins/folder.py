"""Packs a source folder on this machine as a zip, so that its present content can be pinned."""

import os
from functools import partial
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.fetch import snapshot, store
from enginekiln.fetch.origins.origin import Download, Origin, PackageQuery
from enginekiln.fetch.pin import Pin


def _pack(root: Path, out: Path) -> None:
    if not root.is_dir():
        raise InputError(f"there is no folder {root}. Check the path.")
    entries = list(root.iterdir())
    if (root / ".git").exists():  # Leave out what git ignores, such as the results of a build.
        listed = git.output(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        entries = [root / file for file in decode(listed).split("\0") if file]
    snapshot.write(out, snapshot.files_in(root, entries))


def _identify(folder: str, _: PackageQuery) -> Pin:
    pin = Pin("source", "", "source.zip", "", origin=ORIGIN.name, location=os.path.abspath(folder))
    digest = store.hashed(pin).sha256
    return pin._replace(version=f"d{digest[:12]}", sha256=digest)


ORIGIN = Origin(
    "folder",
    "whether the folder has changed since; if so, pin it again",
    lambda pin, _: [Download(str(pin.location), partial(_pack, Path(str(pin.location))))],
    spec=r"(\.\.?|\.{0,2}/.*|.+/)",
    identify=_identify,
    is_local=True,
    is_source_tree=True,
)
