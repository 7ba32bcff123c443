"""Reads text as Docker Compose does: variables in values, `.env` files and command lines."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_secret_setting
from enginekiln.base.text import decode_saved

# Returns a variable's value, or None. Its second argument says whether the text has a default.
LookUp = Callable[[str, bool], str | None]

_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{)", re.A)
_IN_BRACES = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-+?])(.*))?", re.A | re.S)
_ASSIGNMENT = re.compile(
    r"""[ \t]*(?:export +)?([\w.-]+)[ \t]*(?:[=:][ \t]*"""
    r"""(?:'([^']*)'|"((?:[^"\\]|\\.)*)"|(?!['"])([^\n]*?)))?"""
    r"""[ \t]*(?:(?<=[ \t'"])#[^\n]*)?(?:\n|\Z)""",
    re.S,
)
_SKIPPED = re.compile(r"(?:[ \t]*(?:#.*)?(?:\n|\Z))*")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "$": "$$"}
_IN_COMMANDS = {"n": "\n", "t": "\t"}  # Any other escaped character stands for itself.
_WORD = re.compile(r"""(?:[^\s'"\\;&|<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.S)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.S)


def interpolate(text: str, look_up: LookUp) -> str:
    """Replace `$NAME`, `${NAME}`, the forms such as `${NAME:-default}`, and `$$`."""
    done, at = "", 0
    while found := _REFERENCE.search(text, at):
        done, at = done + text[at : found.start()], found.end()
        if found[1] or found[2]:
            done += found[1] or look_up(found[2], False) or ""
            continue
        depth, start = 1, at
        while depth and at < len(text):
            depth, at = depth + {"{": 1, "}": -1}.get(text[at], 0), at + 1
        if depth or not (parts := _IN_BRACES.fullmatch(text, start, at - 1)):
            raise InputError("a `${` is malformed. Write `$$` for a plain `$`.")
        done += _value(parts, look_up)
    return done + text[at:]


def _value(in_braces: re.Match[str], look_up: LookUp) -> str:
    name, colon, operator, other = in_braces.groups("")
    value = look_up(name, bool(operator))
    is_set = bool(value) if colon else value is not None
    # A secret stays out of the recipe, so its value is not needed.
    if operator == "?" and not is_set and not is_secret_setting(name, "any"):
        raise InputError(f"the variable {name} is required. Give it as --env {name}=VALUE.")
    if operator == ("+" if is_set else "-"):
        return interpolate(other, look_up)
    return value or ""


def read_env_file(path: Path, outer: Mapping[str, str]) -> dict[str, str]:
    """Read a `.env` file. Its values may use its earlier variables, and the `outer` ones."""
    text, at = decode_saved(path.read_bytes(), path).replace("\r\n", "\n"), 0
    values: dict[str, str] = {}

    def look_up(name: str, _has_default: bool) -> str | None:
        return outer.get(name, values.get(name))

    while (skipped := _SKIPPED.match(text, at)) and (at := skipped.end()) < len(text):
        if not (found := _ASSIGNMENT.match(text, at)):
            line = text.count("\n", 0, at) + 1
            raise InputError(f"{path}:{line}: write this line as NAME=VALUE, and close its quotes.")
        (name, literal, quoted, plain), at = found.groups(), found.end()
        if quoted is not None:
            plain = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), quoted)
        value = literal if plain is None else interpolate(plain, look_up)
        if (value := outer.get(name) if value is None else value) is not None:
            values[name] = value
    return values


def split_words(line: str) -> list[str]:
    """Split a command that is written as one string. No shell runs it, so it has no operators."""
    if rest := _WORD.sub("", line).strip():
        raise InputError(
            f"its command has a {rest[0]} that no shell would read. Write the command as a list, "
            "or give it to `bash -c` in quotes."
        )

    def unquoted(part: re.Match[str]) -> str:
        escaped = part[0] if part[3] else part[2] or ""
        return part[1] or re.sub(r"(?s)\\(.)", lambda e: _IN_COMMANDS.get(e[1], e[1]), escaped)

    return [_QUOTED.sub(unquoted, word) for word in _WORD.findall(line)]
