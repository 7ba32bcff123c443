"""What a name such as a URL or a tag stood for when it was last used here."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, document
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.fetch.store import stored_path


class ResolvedRef(NamedTuple):
    sha256: str
    stamp: str  # What the server said of it then: an entity tag, a time or a commit.

    @property
    def is_at_hand(self) -> bool:
        return stored_path(self.sha256).is_file()


def _file(name: str) -> Path:
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return cache_folder() / "releases" / f"seen-{digest}"


def last(name: str) -> ResolvedRef | None:
    with suppress(FileNotFoundError, InputError):
        return document.parse(_file(name).read_bytes(), name, lambda f: ResolvedRef(*f["seen"]))
    return None


def record(name: str, seen: ResolvedRef) -> None:
    atomic.write_bytes(_file(name), document.render({"seen": seen}))
