"""Provides `_patchlib`, which many public patch scripts import, for those that come without it."""

import ast
import os
import sys
from pathlib import Path


def apply(path: "str | os.PathLike[str]", anchor: str, new: str, sentinel: str, label: str) -> None:
    """Replace the one `anchor` in the file, unless `sentinel` shows that it is done."""
    file = Path(path)
    if not file.is_file():
        sys.exit(f"{label}: {file} is missing")
    text = file.read_text()
    if sentinel in text:
        print(f"{label}: skipped, as the file has it already")
        return
    if (count := text.count(anchor)) != 1:
        sys.exit(f"{label}: the anchor must occur once in {file}, and occurs {count} times")
    edited = text.replace(anchor, new)
    ast.parse(edited, str(file))
    file.write_text(edited)
    print(f"{label}: applied")
