"""Recognises by its name a file that must not be shipped unasked: a hidden one, or a secret."""

import re

SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".pth", ".sh", ".bash", ".patch", ".diff", ".jinja"),
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"),
)
_SECRET = r"secrets?|credentials?|passw(or)?ds?|tokens?|(api|access|private)[_-]?keys?|netrc"
_KEY_FILE = re.compile(r"^\.|^id_(rsa|dsa|ecdsa|ed25519)|\.(env|pem|key|p12|pfx|kdbx)$")


def is_private(name: str) -> bool:
    """Say whether a file is hidden, or is named like a secret.

    The test is narrower for source files, because in an LLM engine many are named after tokens.
    """
    name = name.lower()
    secret = rf"^(\w+_token|{_SECRET})\.sh$|^({_SECRET})\.py$"
    if not name.endswith(SOURCE_SUFFIXES):
        secret = rf"(?<![a-z])({_SECRET})(?![a-z])"
    return bool(_KEY_FILE.search(name) or re.search(secret, name))
