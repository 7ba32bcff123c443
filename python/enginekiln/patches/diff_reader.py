"""Reads unified diffs as git, GNU diff, mail programs and editors leave them."""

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
_OPENINGS = ("diff -", "--- ", "Index: ", "index ", "From ", "@@")
_CUT_OFF = "the patch is cut off here. Get it again or, if it is whole, remove these lines"


def read_diff(data: bytes, source: str, *, recount: bool = False) -> Diff:
    """Parse a diff. With `recount`, hunks end where their lines do, whatever `@@` says."""
    text = decode_saved(data, source)
    if "\n" not in text:
        text = text.replace("\r", "\n")
    text = mail.unwrapped(text)
    # Git never ends an `@@` or `diff` line in CR, so an editor converted the whole file.
    if re.search(r"^(@@|diff ).*\r$", text, re.M):
        text = re.sub(r"\r$", "", text, flags=re.M)
    return _Reader(text, source, recount).diff()


class _Reader(HunkReader):
    def diff(self) -> Diff:
        commits: list[list[FileDiff]] = [[]]
        header_end, files_end, count = 0, 0, 0
        in_message = False  # Where people write what they like.
        while self._at < len(self._lines):
            line = self._line()
            if self._starts_file(self._at) and not (in_message and self._is_mention()):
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
        files = (file for commit in commits for file in self._in_sequence(commit))
        return Diff("".join(f"{line}\n" for line in header), tuple(files))

    def _is_mention(self) -> bool:
        """Whether a line that looks like the start of a file has nothing of one below it."""
        below = self._after_blanks(self._at + 1)
        if self._starts_names(self._at):
            return not self._line(self._after_blanks(below + 1)).startswith("@@")
        return not (_GIT_FIELD.fullmatch(self._line(below)) or self._starts_names(below))

    def _check_skipped(self, line: str, follows_file: bool) -> None:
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
        """Refuse a text that stops in what leads up to another file."""
        rest = [at for at in range(files_end, len(self._lines)) if self._lines[at].strip()]
        for at in rest:
            if re.match(mail.ENVELOPE, self._lines[at]):
                raise self._error(f"this mail has no diff, so {_CUT_OFF}", at)
        last = self._lines[rest[-1]] if rest else ""
        begun = not self._has_final_newline and any(
            opening.startswith(last[: len(opening)]) for opening in _OPENINGS
        )
        if last and (begun or re.match(r"diff -|--- [^-]*/|Index: ", last)):
            raise self._error(_CUT_OFF, rest[-1])

    def _in_sequence(self, commit: list[FileDiff]) -> list[FileDiff]:
        """A commit copies and renames files as they were before it, so those come first."""
        ordered: list[FileDiff] = []
        for file in commit:
            moves = file.old and file.new and file.old != file.new
            spoilers = (at for at, other in enumerate(ordered) if _spoils(other, file))
            at = next(spoilers, len(ordered)) if moves else len(ordered)
            if any(_spoils(file, other) for other in ordered[at:]):
                raise InputError(
                    f"{self._source} moves {file.old} and other files into each other's places. "
                    "Make it again with `git diff --no-renames`."
                )
            ordered.insert(at, file)
        return ordered

    def _advance(self) -> str:
        line = self._line()
        self._at = self._after_blanks(self._at + 1)
        return line

    def _file(self) -> FileDiff:
        start = self._at
        is_git = self._line().startswith("diff --git ")
        file, is_whole = self._git_header() if is_git else (FileDiff(None, None), False)
        epochs = False, False
        if self._starts_names(self._at):
            (old, old_date), (new, new_date) = (self._name(self._advance()) for _ in range(2))
            # `diff -N` marks a missing file with the epoch, in the local time zone.
            epochs = _is_epoch(old_date), _is_epoch(new_date)
            file = file._replace(old=old, new=new)
            if not self._line().startswith("@@"):
                raise self._error(
                    f"no hunk follows the header of {new or old}. If the patch is cut off, "
                    "get it again"
                )
        if not file.paths:
            raise self._error("this header names no file. Regenerate the patch", start)
        hunks = []
        while self._line().startswith("@@"):
            hunks.append(self._hunk(file.path))
        if not hunks:
            self._check_skipped(self._line(), True)
            if not is_whole and (file.old is None or self._is_last()):
                raise self._error(f"the edits of {file.path} are missing, so {_CUT_OFF}", start)
        elif epochs[0] and len(hunks) == 1 and not hunks[0].before and not hunks[0].start:
            file = file._replace(old=None)
        elif epochs[1] and len(hunks) == 1 and not hunks[0].after and hunks[0].start == 1:
            file = file._replace(new=None)
        if not is_git and file.old and file.new:
            # A plain diff names one file twice, as in `x.py.orig` and `x.py`.
            path = file.old if file.new.startswith(f"{file.old}.") else file.new
            file = file._replace(old=path, new=path, alias=file.old)
        if not file.paths:
            raise self._error("this header names no file. Regenerate the patch", start)
        for path in file.paths:
            self._check_path(path, start)
        changing = tuple(hunk for hunk in hunks if hunk.before != hunk.after)
        return file._replace(hunks=changing, open_ended=bool(hunks) and self._stops_short())

    def _git_header(self) -> tuple[FileDiff, bool]:
        """The file, and whether the header is all that there is to say of it."""
        names = self._advance().removeprefix("diff --git ")
        path = self._path(_first_name(names))
        fields: dict[str, str] = {}
        while field := _GIT_FIELD.fullmatch(self._line()):
            is_name = field[1].endswith(("from", "to"))
            fields[field[1]] = _unquote(field[2]) if is_name else field[2].strip()
            if not is_name and re.search(r"\b1[26]0000$", fields[field[1]]):
                raise self._error(f"{path} is a link or a submodule, which a wheel cannot hold")
            self._advance()
        old = fields.get("rename from", fields.get("copy from", path))
        new = fields.get("rename to", fields.get("copy to", path))
        ids = re.match(r"(\w+)\.\.(\w+)", fields.get("index", ""))
        file = FileDiff(old, new, blobs=(ids[1], ids[2]) if ids else ("", ""))
        mode = fields.get("new file mode", fields.get("new mode", ""))
        executable = bool(int(mode, 8) & 0o100) if re.fullmatch("[0-7]{6}", mode) else None
        if "new file mode" in fields:
            is_empty = "index" not in fields or is_blob(b"", file.blobs[1])
            file = file._replace(old=None, executable=executable or None)
            return file, is_empty and executable is not None
        if "deleted file mode" in fields:
            return file._replace(new=None), True
        is_named = bool(fields.keys() & {"rename to", "copy to"})
        is_whole = is_named if old != new else executable is not None
        if is_named and self._at >= len(self._lines) and not self._has_final_newline:
            is_whole = self._lines[-1].partition(" to ")[2].lstrip('"') in (
                names[at:] for at in range(len(names))
            )
        has_edits = "index" in fields or fields.get("similarity index", "100%") != "100%"
        file = file._replace(executable=executable, copied="copy to" in fields)
        return file, is_whole and not has_edits

    def _name(self, line: str) -> tuple[str | None, str]:
        """The path on a `---` or `+++` line, and its date."""
        name, tab, date = line[4:].lstrip().partition("\t")
        if not tab:
            name, _, date = re.sub(r" +(?=\d{4}-\d\d-\d\d \d\d:)", "\t", name).partition("\t")
            name = name.rstrip()
        return None if name == "/dev/null" else self._path(name), date

    def _path(self, name: str) -> str:
        name = _unquote(name)
        side, _, rest = name.partition("/")
        # Git drops any first folder, as of `diff -ru old new`. Importing finds prefixes itself.
        if rest and (side in ("a", "b") or (side and not self._recount and _is_prefixed(name))):
            name = rest
        return "/".join(part for part in name.split("/") if part != ".")

    def _check_path(self, path: str, at: int) -> None:
        # Importing looks up foreign prefixes in the tree, so only then may a path be absolute.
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


def _spoils(earlier: FileDiff, moved: FileDiff) -> bool:
    """Whether `earlier` replaces the file that `moved` starts from, in a way one commit can."""
    if not (moved.old and moved.new) or moved.old == moved.new:
        return False
    if earlier.old and earlier.old != earlier.new and earlier.new == moved.old:
        return True
    return moved.copied and not earlier.copied and earlier.old == moved.old


def _is_epoch(date: str) -> bool:
    return bool(re.match(r"(1970-01-01|1969-12-31) ", date))


def _is_prefixed(path: str) -> bool:
    """Whether an engine knows the path only without its first folder."""
    whole, rest = (
        any(engine.role(engine.tree_path(name)) is not Role.UNKNOWN for engine in ENGINES.values())
        for name in (path, path.partition("/")[2])
    )
    return rest and not whole


def _first_name(names: str) -> str:
    """Of the two on a `diff --git` line, either of which may have spaces."""
    if quoted := re.match(f"({_QUOTED}) ", names):
        return quoted[1]
    for text in (names, names.strip()):
        for space in re.finditer(" ", text):
            first, second = text[: space.start()], text[space.end() :]
            if first.split("/", 1)[-1] == second.split("/", 1)[-1]:
                return first
    return names.strip().partition(" ")[0]


def _unquote(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    return decode(
        codecs.decode(encode(name[1:-1]), "unicode_escape", "replace").encode("latin-1", "replace")
    )
