"""Reads and writes the JSON files that users keep, such as lanes, locks and manifests.

Each has a field `format`, so that a file from a newer enginekiln is refused.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode_saved

FORMAT = 1

T = TypeVar("T")
Fields = Mapping[str, Any]


def parse(data: bytes, source: str, build: Callable[[Fields], T]) -> T:
    """Check a document's format, and return what `build` makes of its fields.

    `source` names the document in messages. A KeyError, TypeError or ValueError from `build` is
    reported as a fault of the document.
    """
    try:
        fields = json.loads(decode_saved(data, source))
        if fields["format"] != FORMAT:
            raise InputError(
                f"{source} has format {fields['format']!r}, and this enginekiln reads "
                f"format {FORMAT}. Upgrade enginekiln."
            )
        return build(fields)
    except KeyError as error:
        raise InputError(f"{source} lacks the field {error}. Add it.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{source} is malformed: {error}. Correct or restore it.") from None


def read(path: Path, build: Callable[[Fields], T], shown_as: str = "") -> T:
    """Parse the document in a file. Messages call it `shown_as`, or else by its path."""
    return parse(path.read_bytes(), shown_as or str(path), build)


def render(fields: Fields) -> bytes:
    """Format a document with one list item a line, so that diffs show one pin or file a line."""

    def value_text(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    items = {"format": FORMAT, **fields}.items()
    body = ",\n".join(f"  {json.dumps(key)}: {value_text(value)}" for key, value in items)
    return ("{\n" + body + "\n}\n").encode()
