"""Text as editors save it. Bytes that are not UTF-8 survive a round trip."""

import json

from enginekiln.base.errors import InputError


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_saved(data: bytes, source: object) -> str:
    """Decode a file that a person saved: UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise InputError(f"{source} is binary or cut off. Save it as UTF-8 text.") from None


def lines_of(text: str) -> list[str]:
    """Split at LF alone, as git does, keeping the line ends."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])
