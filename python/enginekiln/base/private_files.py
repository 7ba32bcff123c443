"""Recognises by its name a file or a setting that must not be shipped unasked."""

import re

SOURCE_SUFFIXES = (
    *(".py", ".pyi", ".pth", ".sh", ".bash", ".patch", ".diff", ".jinja"),
    *(".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc", ".inl"),
)
_SECRET = r"secrets?|credentials?|passw(or)?ds?|tokens?|(api|access|private)[_-]?keys?|netrc"
# An LLM engine has many settings about tokens, so only some kinds of token count.
_SECRET_SETTING = (
    r"(^|_)(secret(_key)?|passw(or)?d|(api|access|private)_?key"
    r"|(hf|hub|github|gh|auth|access|api|session)_token)$"
)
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


def is_secret_setting(name: str, value: str) -> bool:
    """Say whether a variable or a flag holds a secret, by its name or by a login in its value."""
    is_named = re.search(_SECRET_SETTING, name.lower().replace("-", "_"))
    has_value = not re.fullmatch(r"|[01]|[Tt]rue|[Ff]alse|--.*", value)
    return bool(is_named and has_value) or bool(re.search(r"://[^/\s:@]+:[^/\s@]+@", value))
