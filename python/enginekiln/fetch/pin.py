"""A file pinned by its hash. An index's address is the user's configuration, never a pin's."""

import re
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.base.errors import InputError

# In the dist-info folder of a base that enginekiln put together, and no one published.
ANCESTRY = "enginekiln-base.json"


def canonical_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class Pin(NamedTuple):
    name: str
    version: str
    file: str
    sha256: str
    subdir: str | None = None  # Set for conda packages only.
    model: str | None = None  # For a file of a Hugging Face model, whose commit is `version`.
    origin: str | None = None  # Unless it is an index, or one of the two above says it.
    location: str | None = None  # In that origin's terms.

    @classmethod
    def from_fields(cls, fields: document.Fields) -> "Pin":
        pin = cls(
            fields["name"],
            fields["version"],
            fields["file"],
            fields["sha256"],
            *map(fields.get, cls._field_defaults),
        )
        if not re.fullmatch(r"[0-9a-f]{64}", pin.sha256):
            raise ValueError(f"the sha256 of {pin.file} is not 64 lower-case hex digits")
        for word in (pin.name, pin.version, pin.file):
            if not re.fullmatch(r"\w[\w.+!-]*", word):
                raise ValueError(f"{word!r} is not a package name, version or file name")
        return pin

    @classmethod
    def of_wheel(cls, file: str) -> "Pin":
        """With no hash yet."""
        match = re.fullmatch(r"(\w[\w.]*)-(\w[\w.+!]*)(-[\w.]+){3,4}\.whl", file, re.A)
        if not match:
            raise InputError(f"{file} is not named like a wheel. Restore its original name.")
        return cls(canonical_name(match[1]), match[2], file, "")

    def fields(self) -> dict[str, str]:
        return {key: value for key, value in self._asdict().items() if value is not None}


def read_lock(path: Path) -> list[Pin]:
    return document.parse(
        path.read_bytes(), str(path), lambda lock: list(map(Pin.from_fields, lock["packages"]))
    )
