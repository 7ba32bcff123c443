"""Recognises a file or a setting that must not be shipped unasked."""

import re
from collections.abc import Sequence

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
_LOGIN_FILE = re.compile(
    r"/(\.netrc|\.git-credentials|\.pgpass|huggingface/(stored_)?tokens?|id_(rsa|dsa|ecdsa|ed25519)"
    r"|[^/]*\.(p12|pfx|kdbx))$"
)
# Private keys, and the tokens of Hugging Face, GitHub, GitLab, AWS, NVIDIA, PyPI and OpenAI.
_KNOWN_SECRET = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\s|\\n)+[\w+/-]{4}|\bAKIA[A-Z0-9]{16}\b"
    r"|\b(hf_|gh[pousr]_)[A-Za-z0-9]{30}|\b(github_pat_|glpat-|nvapi-|pypi-AgE|sk-proj-)[\w-]{20}"
    r'|"auth"\s*:\s*"[\w+/=]{12}'
)
# `NAME=value`, `"name": "value"` or `--name value`.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(--[\w-]+(?= )|[\w-]+(?=["']? *[=:]))["']? *[=:]? *(["']?)([^\s"',;}]+)"""
)
# A value that is looked up, or that stands in for the real one.
_NO_VALUE = re.compile(
    r"(?i).*[$<{(\[%`\\].*|empty|none|null|dummy|unused|x+|\*+|\.+|your[_-].*|-.*"
)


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
    return bool((is_named and has_value) or _has_login(value) or _KNOWN_SECRET.search(value))


def secret_flag_in(words: Sequence[str]) -> str:
    """Name the secret in a command, if it has one. A word may itself be a line of shell."""
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if name := _secret_in_text(f"{word} {following}" if word.startswith("--") else word):
            return name
    return ""


def secret_in_file(path: str, content: bytes) -> str:
    """Say what makes a file that was asked for by name a secret, or return nothing."""
    if _LOGIN_FILE.search(path) and content.strip():
        return "holds a login"
    if b"\0" in content[:8000]:
        return ""
    is_code = path.endswith(SOURCE_SUFFIXES) and not path.endswith((".sh", ".bash"))
    is_python = re.match(rb"#!.*python", content)
    name = _secret_in_text(content.decode("latin-1"), is_code or bool(is_python))
    return name and f"holds a secret ({name})"


def _has_login(text: str) -> bool:
    return any(
        not _NO_VALUE.fullmatch(word) for word in re.findall(r"://[^/\s:@]+:([^/\s@]+)@", text)
    )


def _secret_in_text(text: str, is_code: bool = False) -> str:
    """Name a secret that the text spells out. In code, a value without quotes is an expression."""
    if _KNOWN_SECRET.search(text) or _has_login(text):
        return "a key, a token or a password"
    for name, quote, value in _ASSIGNMENT.findall(text):
        is_literal = (quote or not is_code) and not _NO_VALUE.fullmatch(value)
        # A tokenizer's vocabulary gives a number for the word "password".
        if (
            is_literal
            and not (name.islower() and value.isdigit())
            and is_secret_setting(name, value)
        ):
            return str(name)
    return ""
