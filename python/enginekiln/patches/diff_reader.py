"""Parses unified diffs, as git, GNU diff, mail programs and editors leave them.

git applies only well-formed patches, and silently ignores some damage. This parser accepts what
people really save, and refuses a patch that is cut off or would write outside the tree.
"""

import codecs
import re

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, decode_saved, encode
from enginekiln.engines import ENGINES
from enginekiln.engines.engine import Role
from enginekiln.patches import mail
from enginekiln.patches.diff import Diff, FileDiff, is_blob
from enginekiln.patches.hunk_reader import NUMBERS, HunkReader

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_GIT_FIELD = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|rename from|rename to|copy from|copy to"
    r"|index|similarity index|dissimilarity index) (.*)"
)
_MAIL = re.compile(f"{mail.ENVELOPE}|Subject: ")
_LOGGED_COMMIT = re.compile(r"(commit )?[0-9a-f]{7,64}( |$)")
_BINARY = re.compile(r"GIT binary patch\s*|Binary files .*differ\s*")
# How the lines that lead up to a file or a hunk begin.
_OPENINGS = ("diff -", "--- ", "Index: ", "index ", "From ", "@@")
_CUT_OFF = "the patch is cut off here. Get it again or, if it is whole, remove these lines"


def read_diff(data: bytes, source: str, *, recount: bool = False) -> Diff:
    """Parse a diff. `source` names it in messages.

    With `recount`, a hunk whose `@@` line has the wrong counts is measured by its lines instead.
    """
    text = decode_saved(data, source)
    if "\n" not in text:
        text = text.replace("\r", "\n")
    text = mail.unwrapped(text)
    # Git never ends an `@@` or `diff` line in CR, so an editor converted the whole file.
    if re.search(r"^(@@|diff ).*\r$", text, re.M):
        text = re.sub(r"\r$", "", text, flags=re.M)
    return _Reader(text, source, recount).diff()


class _Reader(HunkReader):
    """Parses the file headers of a diff, and the text around them. Its base class reads hunks."""

    def diff(self) -> Diff:
        commits: list[list[FileDiff]] = [[]]
        header_end, files_end, count = 0, 0, 0
        in_message = False  # A mail's message is free text, which may look like a diff.
        while self._at < len(self._lines):
            line = self._line()
            if self._starts_file(self._at) and not (in_message and self._is_only_mentioned()):
                header_end = header_end if count else self._at
                file = self._file()._replace(number=count)
                if file.hunks or file.old != file.new or file.executable is not None:
                    commits[-1].append(file)
                files_end, count, in_message = self._at, count + 1, False
                continue
            if _MAIL.match(line):
                self._in_mail = in_message = True
                commits.append([])
            elif line.rstrip() in ("--", "---"):
                in_message = self._in_mail and line.rstrip() == "--"
            elif _LOGGED_COMMIT.match(line):
                commits.append([])
            elif not in_message:
                self._check_skipped(line, count > 0)
            self._at += 1
        if not any(commits):
            raise self._no_diff()
        self._check_end(files_end)
        header = [x for x in self._lines[:header_end] if not x.startswith(("diff -", "Index: "))]
        files = (file for commit in commits for file in self._in_applying_order(commit))
        return Diff("".join(f"{line}\n" for line in header), tuple(files))

    def _is_only_mentioned(self) -> bool:
        """Say whether this line only looks like a file's header, with no diff below."""
        below = self._after_blanks(self._at + 1)
        if self._starts_names(self._at):
            return not self._line(self._after_blanks(below + 1)).startswith("@@")
        return not (_GIT_FIELD.fullmatch(self._line(below)) or self._starts_names(below))

    def _check_skipped(self, line: str, follows_file: bool) -> None:
        """Refuse a line outside any diff that shows a change which we would lose."""
        if _BINARY.fullmatch(line):
            raise self._error("it changes a binary file. Patch that file's sources instead")
        if NUMBERS.match(line) or (follows_file and line.startswith("@@")):
            raise self._error("this hunk is cut off from its file. Remove the text above it")
        is_context = line == "*" * 15 or line.startswith("*" * 15 + " ")
        if (is_context and re.match(r"\*\*\* \d", self._line(self._at + 1))) or (
            re.fullmatch(r"[\d,]+[acd][\d,]+", line) and self._line(self._at + 1)[:1] in ("<", ">")
        ):
            raise self._error("this is no unified diff. Make it again with `diff -u`")

    def _no_diff(self) -> InputError:
        if any(line.startswith("\x1b[") for line in self._lines):
            return InputError(f"{self._source} has colour codes. Make it again with --no-color.")
        return InputError(
            f"{self._source} is empty: it holds no unified diff that changes a file. "
            "Remove it or, if it is a script, turn it into a patch with `enginekiln import`."
        )

    def _check_end(self, files_end: int) -> None:
        """Refuse a patch that ends in the middle of another file's header or mail."""
        rest = [at for at in range(files_end, len(self._lines)) if self._lines[at].strip()]
        for at in rest:
            if re.match(mail.ENVELOPE, self._lines[at]):
                raise self._error(f"this mail has no diff, so {_CUT_OFF}", at)
        last = self._lines[rest[-1]] if rest else ""
        is_partial_line = not self._has_final_newline and any(
            opening.startswith(last[: len(opening)]) for opening in _OPENINGS
        )
        if last and (is_partial_line or re.match(r"diff -|--- [^-]*/|Index: ", last)):
            raise self._error(_CUT_OFF, rest[-1])

    def _in_applying_order(self, commit: list[FileDiff]) -> list[FileDiff]:
        """Order a commit's files so that they can be applied one after another.

        A commit copies and renames files as they were before it, so those must precede their edits.
        """
        ordered: list[FileDiff] = []
        for file in commit:
            moves = file.old and file.new and file.old != file.new
            conflicts = (at for at, other in enumerate(ordered) if _overwrites_source(other, file))
            at = next(conflicts, len(ordered)) if moves else len(ordered)
            if any(_overwrites_source(file, other) for other in ordered[at:]):
                raise InputError(
                    f"{self._source} moves {file.old} and other files into each other's places. "
                    "Make it again with `git diff --no-renames`."
                )
            ordered.insert(at, file)
        return ordered

    def _advance(self) -> str:
        """Return the current line, and move to the next one that is not blank."""
        line = self._line()
        self._at = self._after_blanks(self._at + 1)
        return line

    def _file(self) -> FileDiff:
        """Read one file's header and hunks."""
        start = self._at
        is_git = self._line().startswith("diff --git ")
        file, is_complete = self._git_header() if is_git else (FileDiff(None, None), False)
        is_old_missing = is_new_missing = False
        if self._starts_names(self._at):
            (old, old_date), (new, new_date) = (self._name(self._advance()) for _ in range(2))
            # `diff -N` marks a missing file with the epoch, in the local time zone.
            is_old_missing, is_new_missing = _is_epoch(old_date), _is_epoch(new_date)
            file = file._replace(old=old, new=new)
            if not self._line().startswith("@@"):
                raise self._error(
                    f"no hunk follows the header of {new or old}. If the patch is cut off, "
                    "get it again"
                )
        self._require_name(file, start)
        hunks = []
        while self._line().startswith("@@"):
            hunks.append(self._hunk(file.path))
        if not hunks:
            self._check_skipped(self._line(), True)
            if not is_complete and (file.old is None or self._is_last()):
                raise self._error(f"the edits of {file.path} are missing, so {_CUT_OFF}", start)
        elif is_old_missing and len(hunks) == 1 and not hunks[0].before and not hunks[0].start:
            file = file._replace(old=None)
        elif is_new_missing and len(hunks) == 1 and not hunks[0].after and hunks[0].start == 1:
            file = file._replace(new=None)
        if not is_git and file.old and file.new:
            # A plain diff names one file twice, as in `x.py.orig` and `x.py`.
            path = file.old if file.new.startswith(f"{file.old}.") else file.new
            file = file._replace(old=path, new=path, alias=file.old)
        self._require_name(file, start)
        for path in file.paths:
            self._check_path(path, start)
        changing = tuple(hunk for hunk in hunks if hunk.before != hunk.after)
        return file._replace(hunks=changing, open_ended=bool(hunks) and self._stops_short())

    def _require_name(self, file: FileDiff, at: int) -> None:
        if not file.paths:
            raise self._error("this header names no file. Regenerate the patch", at)

    def _git_header(self) -> tuple[FileDiff, bool]:
        """Read a `diff --git` header, and say whether it is complete without hunks."""
        names = self._advance().removeprefix("diff --git ")
        path = self._path(_first_name(names))
        fields: dict[str, str] = {}
        while field := _GIT_FIELD.fullmatch(self._line()):
            key, value = field.groups()
            is_name = key.endswith(("from", "to"))
            fields[key] = _unquote(value) if is_name else value.strip()
            if not is_name and re.search(r"\b1[26]0000$", fields[key]):
                raise self._error(f"{path} is a link or a submodule, which a wheel cannot hold")
            self._advance()
        old = fields.get("rename from", fields.get("copy from", path))
        new = fields.get("rename to", fields.get("copy to", path))
        ids = re.match(r"(\w+)\.\.(\w+)", fields.get("index", ""))
        old_blob, new_blob = ids.groups() if ids else ("", "")
        file = FileDiff(old, new, old_blob=old_blob, new_blob=new_blob)
        mode = fields.get("new file mode", fields.get("new mode", ""))
        executable = bool(int(mode, 8) & 0o100) if re.fullmatch("[0-7]{6}", mode) else None
        if "new file mode" in fields:
            is_empty = "index" not in fields or is_blob(b"", file.new_blob)
            file = file._replace(old=None, executable=executable or None)
            return file, is_empty and executable is not None
        if "deleted file mode" in fields:
            return file._replace(new=None), True
        is_named = bool(fields.keys() & {"rename to", "copy to"})
        is_complete = is_named if old != new else executable is not None
        # If the text ends inside the new name, the `diff --git` line shows whether that is whole.
        if is_named and self._at >= len(self._lines) and not self._has_final_newline:
            last = self._lines[-1].partition(" to ")[2].lstrip('"')
            is_complete = bool(last) and names.endswith(last)
        has_edits = "index" in fields or fields.get("similarity index", "100%") != "100%"
        file = file._replace(executable=executable, copied="copy to" in fields)
        return file, is_complete and not has_edits

    def _name(self, line: str) -> tuple[str | None, str]:
        """Return the path and the date on a `---` or `+++` line."""
        name, tab, date = line[4:].lstrip().partition("\t")
        if not tab:
            name, _, date = re.sub(r" +(?=\d{4}-\d\d-\d\d \d\d:)", "\t", name).partition("\t")
            name = name.rstrip()
        return None if name == "/dev/null" else self._path(name), date

    def _path(self, name: str) -> str:
        name = _unquote(name)
        side, _, rest = name.partition("/")
        # Like git, drop the first folder, as in `diff -ru old new`. `enginekiln import`, which
        # recounts, finds such prefixes itself.
        if rest and (side in ("a", "b") or (side and not self._recount and _is_prefixed(name))):
            name = rest
        return "/".join(part for part in name.split("/") if part != ".")

    def _check_path(self, path: str, at: int) -> None:
        # Only `enginekiln import` accepts an absolute path, because it maps paths onto the tree.
        parts = path.lstrip("/").split("/") if self._recount else path.split("/")
        if {"", "..", ".git"} & {part.lower() for part in parts}:
            raise self._error(
                f"the path {path!r} leaves the source tree. "
                "Write it relative to the repository's root, as in a/vllm/envs.py",
                at,
            )
        if re.search(r"[\\\0-\x1f]", path):
            raise self._error(
                f"the path {path!r} has a backslash or a control character, with which it leaves "
                "the source tree on some systems. Write it as in a/vllm/envs.py",
                at,
            )


def _overwrites_source(earlier: FileDiff, moved: FileDiff) -> bool:
    """Say whether `earlier` replaces the file that `moved` is copied or renamed from."""
    if not (moved.old and moved.new) or moved.old == moved.new:
        return False
    if earlier.old and earlier.old != earlier.new and earlier.new == moved.old:
        return True
    return moved.copied and not earlier.copied and earlier.old == moved.old


def _is_epoch(date: str) -> bool:
    return bool(re.match(r"(1970-01-01|1969-12-31) ", date))


def _is_prefixed(path: str) -> bool:
    """Say whether an engine recognizes the path only without its first folder."""
    whole, rest = (
        any(engine.role(engine.tree_path(name)) is not Role.UNKNOWN for engine in ENGINES.values())
        for name in (path, path.partition("/")[2])
    )
    return rest and not whole


def _first_name(names: str) -> str:
    """Return the first path on a `diff --git` line. Either path may hold spaces."""
    if quoted := re.match(f"({_QUOTED}) ", names):
        return quoted[1]
    for text in (names, names.strip()):
        for space in re.finditer(" ", text):
            first, second = text[: space.start()], text[space.end() :]
            if first.split("/", 1)[-1] == second.split("/", 1)[-1]:
                return first
    return names.strip().partition(" ")[0]


def _unquote(name: str) -> str:
    """Undo git's C-style quoting of a path."""
    if not re.fullmatch(_QUOTED, name):
        return name
    unescaped = codecs.decode(encode(name[1:-1]), "unicode_escape", "replace")
    return decode(unescaped.encode("latin-1", "replace"))
