"""A source tree on this machine, as it is now."""

import os
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.fetch import snapshot, store
from enginekiln.fetch.origins.origin import Origin, Source, Wanted
from enginekiln.fetch.pin import Pin


class _Copier:
    def download(self, url: str, path: Path, name: str) -> None:
        if not (root := Path(url)).is_dir():
            raise InputError(f"there is no folder {root}. Check the path.")
        entries = list(root.iterdir())
        if (root / ".git").exists():  # Without what a build has left there.
            listed = git.output(
                root, "ls-files", "-z", "--cached", "--others", "--exclude-standard"
            )
            entries = [root / file for file in decode(listed).split("\0") if file]
        snapshot.write(path, snapshot.files_in(root, entries))


def _identify(folder: str, _: Wanted) -> Pin:
    pin = Pin("source", "", "source.zip", "", origin=ORIGIN.name, location=os.path.abspath(folder))
    digest = store.hashed(pin).sha256
    return pin._replace(version=f"d{digest[:12]}", sha256=digest)


ORIGIN = Origin(
    "folder",
    "whether the folder has changed since; if so, pin it again",
    lambda pin, _: [Source(_Copier(), str(pin.location))],
    spec=r"(\.\.?|\.{0,2}/.*|.+/)",
    identify=_identify,
    is_local=True,
    is_source_tree=True,
)
