"""Recognises a folder that holds diffs and the script that applies them."""

import re
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.importer.change import listing
from enginekiln.importer.scripts.script_inputs import DIFFS, PROGRAMS, without_comments

_APPLIES = re.compile(r"\.(patch|diff)\b")


def main_script(folder: Path) -> Path | None:
    """Find the script at a folder's top that leads to its diffs. Return None if it has none."""
    if not any(path.name.endswith(DIFFS) for path in folder.rglob("*")):
        return None
    scripts = (path for path in sorted(folder.iterdir()) if path.name.endswith(PROGRAMS))
    texts = {p: without_comments(decode(p.read_bytes())) for p in scripts if p.is_file()}
    found = {path for path, text in texts.items() if _APPLIES.search(text)}
    # A script that calls one of those takes its place.
    for _ in texts:
        calls = {(a, b) for a in texts for b in found if a != b and b.name in texts[a]}
        found = found - {called for _, called in calls} | {caller for caller, _ in calls}
    if len(found) > 1:
        names = listing(sorted(path.name for path in found))
        raise InputError(
            f"{folder} has several scripts for its diffs: {names}. Import one of them."
        )
    return next(iter(found), None)
