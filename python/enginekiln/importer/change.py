"""What an import found."""

from collections.abc import Sequence
from typing import NamedTuple

from enginekiln.patches.patching import Files

_LISTED = 10


class Change(NamedTuple):
    files: Files  # As the source leaves them.
    header: str = ""  # The source's own words, if it has any.


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
