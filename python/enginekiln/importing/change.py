"""What an import found."""

import sys
from typing import NamedTuple

from enginekiln.patching import Files


class Change(NamedTuple):
    files: Files  # As the source leaves them.
    header: str = ""  # The source's own words, if it has any.


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
