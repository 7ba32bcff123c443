"""Converts between bytes and text. Bytes that are not valid UTF-8 survive a round trip."""

import json

from enginekiln.base.errors import InputError


def decode(data: bytes) -> str:
    """Decode a program's output, or a file whose bytes must be written back unchanged."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_saved(data: bytes, source: object) -> str:
    """Decode a file that a person saved. All such files go through this one function.

    The standard library recognizes UTF-8, UTF-16 and UTF-32, and drops a byte order mark.
    """
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise InputError(f"{source} is binary or cut off. Save it as UTF-8 text.") from None


def lines_of(text: str) -> list[str]:
    """Split text at LF only, as git does, and keep the line ends."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])
