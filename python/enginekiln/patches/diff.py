"""Unified diffs as values, and their one canonical spelling."""

import hashlib
import re
from typing import NamedTuple

from enginekiln.base.text import encode

NO_NEWLINE = "\\ No newline at end of file\n"
_NEXT_COMMIT = f"commit {'0' * 40}\n"


class Hunk(NamedTuple):
    start: int | None  # In the old file; None after a bare `@@`.
    lines: tuple[str, ...]  # Each starts with its marker and keeps its line end.

    @property
    def before(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def after(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]

    @property
    def has_context(self) -> bool:
        return any(line[0] == " " for line in self.lines)

    def reversed(self) -> "Hunk":
        swap = {"+": "-", "-": "+", " ": " "}
        return self._replace(lines=tuple(swap[line[0]] + line[1:] for line in self.lines))


class FileDiff(NamedTuple):
    old: str | None  # None for a new file.
    new: str | None  # None for a deleted one.
    hunks: tuple[Hunk, ...] = ()
    executable: bool | None = None  # None keeps the mode.
    copied: bool = False
    alias: str | None = None  # A plain diff's other name for the file.
    blobs: tuple[str, str] = ("", "")  # How git's ids of the file before and after start.
    open_ended: bool = False  # The text stops short in it: an editor trimmed it, or it is cut off.
    number: int = 0  # Its place in the text.

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.old, self.new))))

    @property
    def path(self) -> str:
        return self.paths[-1]


class Diff(NamedTuple):
    header: str
    files: tuple[FileDiff, ...]  # Each starts from what those before it leave.

    @property
    def subject(self) -> str:
        """The header's first line, or a mail's subject."""
        mail = re.search(r"^Subject: *(?:\[[^]]*\] *)*(.*(?:\n[ \t]+\S.*)*)", self.header, re.M)
        first = mail[1] if mail else self.header.strip().partition("\n")[0]
        return " ".join(first.lstrip("# ").split())

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for file in self.files for path in file.paths))

    def render(self) -> bytes:
        """The edits alone, in git's format, whatever form they were read from."""
        texts, changed = [], set[str]()
        for file in self.files:
            # Without this line, it would read as a copy of the file as it was at first.
            late = file.old != file.new and file.new and file.old in changed
            texts.append((file.number, (_NEXT_COMMIT if late else "") + _render_file(file)))
            changed.add(file.path)
        return encode("".join(text for _, text in sorted(texts, key=lambda pair: pair[0])))


def is_blob(data: bytes, start_of_id: str) -> bool:
    """Whether git has such an id for `data`, in a repository of either kind."""
    blob = b"blob %d\0%s" % (len(data), data)
    ids = (hashlib.new(name, blob, usedforsecurity=False) for name in ("sha1", "sha256"))
    return bool(start_of_id) and any(full.hexdigest().startswith(start_of_id) for full in ids)


def _quote(path: str) -> str:
    if not re.search(r'["\s]', path):
        return path
    return '"' + path.replace('"', '\\"') + '"'


def _render_file(file: FileDiff) -> str:
    old, new = _quote(f"a/{file.paths[0]}"), _quote(f"b/{file.path}")
    mode = "100755" if file.executable else "100644"
    text = f"diff --git {old} {new}\n"
    if file.old is None:
        text += f"new file mode {mode}\n"
    elif file.new is None:
        text += "deleted file mode 100644\n"
    else:
        if file.executable is not None:
            text += f"old mode {'100644' if file.executable else '100755'}\nnew mode {mode}\n"
        if file.old != file.new:
            verb = "copy" if file.copied else "rename"
            text += f"{verb} from {_quote(file.old)}\n{verb} to {_quote(file.new)}\n"
    if file.hunks:
        text += f"--- {old if file.old else '/dev/null'}\n+++ {new if file.new else '/dev/null'}\n"
    shift = 0
    for hunk in file.hunks:
        start, before, after = hunk.start or 0, len(hunk.before), len(hunk.after)
        # An empty side names the line before it.
        new_start = max(start + shift + (not before) - (not after), 0)
        text += f"@@ -{start},{before} +{new_start},{after} @@\n"
        text += "".join(x if x.endswith("\n") else f"{x}\n{NO_NEWLINE}" for x in hunk.lines)
        shift += after - before
    return text
