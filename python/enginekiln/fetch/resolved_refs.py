"""Remembers which file a URL, a git tag or a branch stood for when it was last used here.

This saves downloading it again, and lets a command notice when a tag or a file has changed.
"""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, document
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.text import encode


class ResolvedRef(NamedTuple):
    sha256: str
    revision: str  # The server's name for that content: an ETag, a date or a commit.


def _file(ref: str) -> Path:
    return cache_folder() / "releases" / f"seen-{hashlib.sha256(encode(ref)).hexdigest()}"


def last(ref: str) -> ResolvedRef | None:
    with suppress(FileNotFoundError, InputError):
        return document.read(_file(ref), lambda fields: ResolvedRef(*fields["seen"]))
    return None


def record(ref: str, resolved: ResolvedRef) -> None:
    atomic.write_bytes(_file(ref), document.render({"seen": resolved}))
