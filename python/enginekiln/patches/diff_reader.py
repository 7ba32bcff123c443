"""Reads unified diffs as git, GNU diff, mail programs and editors leave them."""

import codecs
import re

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, decode_saved, encode
from enginekiln.patches.diff import Diff, FileDiff, Hunk

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_GIT_FIELD = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|rename from|rename to|copy from|copy to"
    r"|index|similarity index|dissimilarity index) (.*)"
)
# Editors strip blank context lines from the end of a file; git writes at most three.
_MAX_STRIPPED_CONTEXT = 3


def read_diff(data: bytes, source: str, *, recount: bool = False) -> Diff:
    """Parse a diff. With `recount`, hunks end where their lines do, whatever `@@` says."""
    text = decode_saved(data, source)
    if "\n" not in text:
        text = text.replace("\r", "\n")
    # Git never ends an `@@` or `diff` line in CR, so an editor converted the whole file.
    if re.search(r"^(@@|diff ).*\r$", text, re.M):
        text = re.sub(r"\r$", "", text, flags=re.M)
    return _Reader(text.removesuffix("\n").split("\n"), source, recount).diff()


class _Reader:
    def __init__(self, lines: list[str], source: str, recount: bool) -> None:
        self._lines, self._source, self._recount = lines, source, recount
        self._at = 0

    def diff(self) -> Diff:
        files: list[FileDiff] = []
        header_end = 0
        while self._at < len(self._lines):
            line = self._line()
            if self._starts_file(self._at):
                header_end = header_end if files else self._at
                files.append(self._file())
            elif line.startswith(("GIT binary patch", "Binary files ")):
                raise self._error("it changes a binary file. Patch that file's sources instead")
            elif _HUNK.match(line) or (files and line.startswith("@@")):
                raise self._error("this hunk is cut off from its file. Remove the text above it")
            else:
                self._at += 1
        files = [f for f in files if f.hunks or f.old != f.new or f.executable is not None]
        if not files:
            raise InputError(
                f"{self._source} is empty: it holds no unified diff that changes a file. "
                "Remove it or, if it is a script, turn it into a patch with `enginekiln import`."
            )
        header = [x for x in self._lines[:header_end] if not x.startswith(("diff -", "Index: "))]
        return Diff("".join(f"{line}\n" for line in header), tuple(files))

    def _line(self, at: int | None = None) -> str:
        at = self._at if at is None else at
        return self._lines[at] if at < len(self._lines) else ""

    def _after_blanks(self, at: int) -> int:
        while at < len(self._lines) and not self._lines[at].strip():
            at += 1
        return at

    def _advance(self) -> str:
        line = self._line()
        self._at = self._after_blanks(self._at + 1)
        return line

    def _error(self, cause: str, at: int | None = None) -> InputError:
        return InputError(f"{self._source}:{(self._at if at is None else at) + 1}: {cause}.")

    def _starts_names(self, at: int) -> bool:
        if not self._line(at).startswith("--- "):
            return False
        return self._line(self._after_blanks(at + 1)).startswith("+++ ")

    def _starts_file(self, at: int) -> bool:
        return self._line(at).startswith("diff --git ") or self._starts_names(at)

    def _file(self) -> FileDiff:
        start = self._at
        is_git = self._line().startswith("diff --git ")
        file = self._git_header() if is_git else FileDiff(None, None)
        if self._starts_names(self._at):
            old, new = self._name(self._advance()), self._name(self._advance())
            if not is_git and old and new:
                # A plain diff names one file twice, as in `x.py.orig` and `x.py`.
                file = file._replace(alias=old)
                old = new = old if new.startswith(f"{old}.") else new
            file = file._replace(old=old, new=new)
            if not self._line().startswith("@@"):
                raise self._error(f"no hunk follows the header of {new or old}. Regenerate it")
        if not file.paths:
            raise self._error("this header names no file. Regenerate the patch", start)
        for path in file.paths:
            self._check_path(path, start)
        hunks = []
        while self._line().startswith("@@"):
            hunks.append(self._hunk(file.path))
        changing = tuple(hunk for hunk in hunks if hunk.before != hunk.after)
        return file._replace(hunks=changing)

    def _git_header(self) -> FileDiff:
        names = self._advance().removeprefix("diff --git ").strip()
        quoted = re.fullmatch(f"({_QUOTED}) .*", names)
        path = _strip_side(_unquote(quoted[1]) if quoted else names[: len(names) // 2])
        fields: dict[str, str] = {}
        while field := _GIT_FIELD.fullmatch(self._line().rstrip()):
            fields[field[1]] = _unquote(field[2])
            if re.search(r"\b1[26]0000$", field[2]) and not field[1].endswith(("from", "to")):
                raise self._error(f"{path} is a link or a submodule, which a wheel cannot hold")
            self._advance()
        old = fields.get("rename from", fields.get("copy from", path))
        new = fields.get("rename to", fields.get("copy to", path))
        executable = fields["new mode"].endswith("755") if "new mode" in fields else None
        if "new file mode" in fields:
            return FileDiff(None, new, executable=fields["new file mode"].endswith("755") or None)
        if "deleted file mode" in fields:
            return FileDiff(old, None)
        return FileDiff(old, new, executable=executable, copied="copy to" in fields)

    def _name(self, line: str) -> str | None:
        dated = re.fullmatch(r"(.*?)(?:\t(.*)| +(\d{4}-\d\d-\d\d \d\d:.*))?", line[4:].strip())
        assert dated
        name, date = dated[1], dated[2] or dated[3] or ""
        # `diff -N` marks a missing file with the epoch, in the local time zone.
        if name == "/dev/null" or re.match(r"(1970-01-01|1969-12-31) ", date):
            return None
        return _strip_side(_unquote(name))

    def _check_path(self, path: str, at: int) -> None:
        # Importing looks up foreign prefixes in the tree, so only then may a path be absolute.
        parts = path.lstrip("/").split("/") if self._recount else path.split("/")
        if {"", "..", ".git"} & {part.lower() for part in parts} or re.search(r"[\\\0-\x1f]", path):
            raise self._error(
                f"the path {path!r} leaves the source tree. "
                "Write it relative to the repository's root, as in a/vllm/envs.py",
                at,
            )

    def _hunk(self, path: str) -> Hunk:
        start = self._at
        numbers = _HUNK.match(self._line())
        self._at += 1
        body = self._body()
        lines = None
        if numbers:
            lines = _fit(body, int(numbers[2] or 1), int(numbers[3] or 1))
        if lines is None:
            if not self._recount:
                raise self._error(
                    f"this hunk of {path} does not have the lines that its @@ line counts. "
                    "If the patch is cut off, get it again; if it was edited by hand, "
                    "`enginekiln import` corrects the counts",
                    start,
                )
            if self._cuts_hunk():
                raise self._error("this line of a hunk starts with none of ' ', '+' and '-'")
            lines = [line or " " for line in _without_trailing_blanks(body)]
        return Hunk(int(numbers[1]) if numbers else None, _with_line_ends(lines))

    def _body(self) -> list[str]:
        body = []
        while self._at < len(self._lines) and self._line()[:1] in " +-\\":
            signature = self._line().rstrip() == "--" and self._line(self._at + 1)[:1].isalnum()
            if signature and not self._starts_file(self._at + 1):
                break
            if self._starts_names(self._at):
                break
            body.append(self._line())
            self._at += 1
        return body

    def _cuts_hunk(self) -> bool:
        """Whether more edits follow the text at which the hunk seemed to end."""
        if self._line().startswith(("@@", "--")):
            return False
        for at in range(self._at, len(self._lines)):
            if self._starts_file(at) or self._line(at).startswith("From "):
                return False
            if self._line(at).startswith(("+", "-", "@@")):
                return True
        return False


def _unquote(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    return decode(
        codecs.decode(encode(name[1:-1]), "unicode_escape", "replace").encode("latin-1", "replace")
    )


def _strip_side(name: str) -> str:
    name = re.sub(r"^[ab]/", "", name)
    return "/".join(part for part in name.split("/") if part != ".")


def _without_trailing_blanks(lines: list[str]) -> list[str]:
    end = len(lines)
    while end and not lines[end - 1].strip():
        end -= 1
    return lines[:end]


def _fit(body: list[str], before: int, after: int) -> list[str] | None:
    """Read the body so that it has the counted lines.

    An empty line is either added spacing, or context whose marker an editor stripped.
    """
    marked = [line for line in body if line]
    trimmed = [line or " " for line in _without_trailing_blanks(body)]
    for lines, may_pad in ((marked, 0), (trimmed, _MAX_STRIPPED_CONTEXT)):
        missing = before - sum(line[0] in " -" for line in lines)
        if 0 <= missing <= may_pad and missing == after - sum(line[0] in " +" for line in lines):
            return lines + [" "] * missing
    return None


def _with_line_ends(lines: list[str]) -> tuple[str, ...]:
    ended: list[str] = []
    for line in lines:
        if line[0] != "\\":
            ended.append(line + "\n")
        elif ended:
            ended[-1] = ended[-1].removesuffix("\n")
    return tuple(ended)
