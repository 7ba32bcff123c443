"""What an import found."""

from typing import NamedTuple

from enginekiln.patches.patching import Files


class Change(NamedTuple):
    files: Files  # As the source leaves them.
    header: str = ""  # The source's own words, if it has any.
