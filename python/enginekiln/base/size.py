"""Parses and formats sizes in bytes."""

import re

from enginekiln.base.errors import UsageError


def parse_size(text: str) -> int:
    """Parse a size such as `500M` or `50GB`. The units are powers of 1024."""
    match = re.fullmatch(r"(\d{1,6})([MGT])I?B?", text.strip().upper())
    if not match or not int(match[1]):
        raise UsageError(f"{text!r} is not a size. Write it like 500M, 50G or 2T")
    return int(match[1]) << {"M": 20, "G": 30, "T": 40}[match[2]]


def format_size(size: int) -> str:
    """Format a number of bytes in MB (a million bytes), as in `1,234.5 MB`."""
    return f"{size / 1e6:,.1f} MB"
