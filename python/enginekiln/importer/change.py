"""The result of importing one diff, script or overlay folder, before it becomes a patch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from enginekiln.patches.patching import Files

_LISTED = 10


class Change(NamedTuple):
    files: Files  # The new content of each file, or None for one that is deleted.
    header: str = ""  # The input's own description of itself, if it has one.
    companions: Mapping[str, Files] = {}  # What a script changes in other packages, by their names.
    is_script: bool = False


def listing(names: Sequence[str]) -> str:
    """Join names for a message, and only count those after the first ten."""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
