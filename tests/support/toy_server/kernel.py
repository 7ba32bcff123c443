"""What the tests patch in the toy engine."""

import zlib

SCALE = 1.0


def logit(context, token):
    return SCALE * (zlib.crc32(f"{context} {token * 7919}".encode()) % 1000) / 100


def shown(text):
    return text


def load():
    """Runs before the server listens."""


TOKEN_MS = 10
