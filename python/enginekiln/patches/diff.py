"""Represents unified diffs, and formats them in one canonical form."""

import hashlib
import re
from typing import NamedTuple

from enginekiln.base.text import encode

NO_NEWLINE = "\\ No newline at end of file\n"
_NEXT_COMMIT = f"commit {'0' * 40}\n"


class Hunk(NamedTuple):
    """One `@@` section of a diff."""

    start: int | None  # Its first line in the old file, or None if its header is a bare `@@`.
    lines: tuple[str, ...]  # Each starts with its marker and keeps its line end.

    @property
    def before(self) -> list[str]:
        """The lines that the hunk expects in the old file."""
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def after(self) -> list[str]:
        """The lines that the hunk leaves in the new file."""
        return [line[1:] for line in self.lines if line[0] != "-"]

    @property
    def has_context(self) -> bool:
        return any(line[0] == " " for line in self.lines)

    def reversed(self) -> "Hunk":
        swap = {"+": "-", "-": "+", " ": " "}
        return self._replace(lines=tuple(swap[line[0]] + line[1:] for line in self.lines))


class FileDiff(NamedTuple):
    """The changes to one file. `old` and `new` are its paths."""

    old: str | None  # None for a new file.
    new: str | None  # None for a deleted one.
    hunks: tuple[Hunk, ...] = ()
    executable: bool | None = None  # None keeps the mode.
    copied: bool = False
    alias: str | None = None  # The name on the `---` line of a non-git diff, such as x.py.orig.
    old_blob: str = ""  # The abbreviated blob ids from git's `index` line.
    new_blob: str = ""
    open_ended: bool = False  # The patch ends inside this file's last hunk, and may be cut off.
    number: int = 0  # Its position among the patch's files.

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.old, self.new))))

    @property
    def path(self) -> str:
        return self.paths[-1]


class Diff(NamedTuple):
    """A whole patch: the text above its first file, and its changes."""

    header: str
    files: tuple[FileDiff, ...]  # In the order in which they apply.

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
        """Format the changes in git's form, without the header, whatever form they were read in."""
        texts, changed = dict[int, str](), set[str]()
        for file in self.files:
            # Within one commit, git copies or renames a file as it was before that commit. To move
            # a file that was already changed, start a new commit.
            follows_change = file.old != file.new and file.new and file.old in changed
            text = (_NEXT_COMMIT if follows_change else "") + _render_file(file)
            texts[file.number] = texts.get(file.number, "") + text
            changed.add(file.path)
        return encode("".join(texts[number] for number in sorted(texts)))


def is_blob(data: bytes, abbreviated_id: str) -> bool:
    """Say whether git's blob id for `data` starts this way, in a SHA-1 or SHA-256 repository."""
    blob = b"blob %d\0%s" % (len(data), data)
    ids = (hashlib.new(name, blob, usedforsecurity=False) for name in ("sha1", "sha256"))
    return bool(abbreviated_id) and any(full.hexdigest().startswith(abbreviated_id) for full in ids)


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
        # By convention, a side with no lines gives the number of the line before it.
        new_start = max(start + shift + (not before) - (not after), 0)
        text += f"@@ -{start},{before} +{new_start},{after} @@\n"
        text += "".join(x if x.endswith("\n") else f"{x}\n{NO_NEWLINE}" for x in hunk.lines)
        shift += after - before
    return text
