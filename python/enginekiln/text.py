"""Text as editors save it. Bytes that are not UTF-8 survive a round trip."""

import codecs


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_saved(data: bytes) -> str:
    """Decode a file that a person saved, dropping any byte order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return decode(data.removeprefix(codecs.BOM_UTF8))


def lines_of(text: str) -> list[str]:
    """Split at LF alone, as git does, keeping the line ends."""
    *whole, last = text.split("\n")
    return [line + "\n" for line in whole] + ([last] if last else [])
