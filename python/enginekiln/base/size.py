"""Sizes as people type them."""

import re

from enginekiln.base.errors import UsageError


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,6})([MGT])I?B?", text.strip().upper())
    if not match or not int(match[1]):
        raise UsageError(f"{text!r} is not a size. Write it like 500M, 50G or 2T")
    return int(match[1]) << {"M": 20, "G": 30, "T": 40}[match[2]]
