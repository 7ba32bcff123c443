"""Reads the hunks of a unified diff.

A hunk ends where the counts on its `@@` line say, as in git. If an editor or a person has changed
the hunk, so that the counts are wrong, its end is found from its lines.
"""

import re

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.patches.diff import Hunk

NUMBERS = re.compile(r"@@ -(?P<start>\d{1,9})(,(?P<old>\d{1,9}))? \+\d+(,(?P<new>\d{1,9}))? @@")
# Editors strip blank context lines from the end of a file; git writes at most three.
MAX_STRIPPED_CONTEXT = 3
_MARKERS = (" ", "+", "-", "\\")
# How prose starts with a dash: a bullet, an arrow, an option or a rule. A removed line of code
# looks like this only if it is indented by one space, as the inside of a C comment is.
_DASHED_PROSE = re.compile(r"-+>? [^\s*/]|--\w\w|-{3,}\s*$")
_ODD_INDENT = re.compile(r"[-+ ] [^\s*/]")


class HunkReader:
    """A cursor over the lines of a diff, which can read a hunk."""

    def __init__(self, text: str, source: str, recount: bool) -> None:
        self._lines, self._source = text.removesuffix("\n").split("\n"), source
        self._recount, self._has_final_newline = recount, text.endswith("\n")
        self._at = 0
        self._in_mail = False
        self._padded = False  # Whether blank context was restored to the latest hunk.
        self._miscounted = False  # Whether any hunk so far had the wrong counts.

    def _line(self, at: int | None = None) -> str:
        at = self._at if at is None else at
        return self._lines[at] if at < len(self._lines) else ""

    def _after_blanks(self, at: int) -> int:
        while at < len(self._lines) and not self._lines[at].strip():
            at += 1
        return at

    def _error(self, cause: str, at: int | None = None) -> InputError:
        return InputError(f"{self._source}:{(self._at if at is None else at) + 1}: {cause}.")

    def _starts_names(self, at: int) -> bool:
        """Say whether a `---` and a `+++` line start here."""
        if not self._line(at).startswith("--- "):
            return False
        return self._line(self._after_blanks(at + 1)).startswith("+++ ")

    def _starts_file(self, at: int) -> bool:
        return self._line(at).startswith("diff --git ") or self._starts_names(at)

    def _starts_signature(self, at: int) -> bool:
        """Say whether a mail's signature starts here."""
        if self._line(at).rstrip() not in ("--", "---") or self._starts_file(at + 1):
            return False
        first = self._line(at + 1)[:1]
        return first.isalnum() or (self._in_mail and first not in ("", "@", *_MARKERS))

    def _starts_notes(self, at: int) -> bool:
        """Say whether notes that start with a dash, and hold no edits, run from here to a file."""
        if not _DASHED_PROSE.match(self._line(at)) or self._starts_file(at):
            return False
        for below in range(at + 1, len(self._lines)):
            line = self._lines[below]
            if self._starts_file(below) or line.startswith("From "):
                break
            is_prose = _DASHED_PROSE.match(line.replace("+", "-"))
            if line.startswith(("@@", "+", "-")) and not is_prose:
                return False
        return True

    def _ends_in_notes(self, hunk_lines: list[str], at: int) -> bool:
        """Say whether notes start here, and the hunk above has no line that looks like them."""
        return self._starts_notes(at) and not any(map(_ODD_INDENT.match, hunk_lines))

    def _is_last(self) -> bool:
        """Say whether no file, hunk or signature follows the cursor."""
        return not any(
            self._starts_file(at) or self._starts_signature(at) or self._line(at).startswith("@@")
            for at in range(self._at, len(self._lines))
        )

    def _stops_short(self) -> bool:
        """Say whether the text ends here in a way that may mean it was cut off."""
        at_end = self._after_blanks(self._at) >= len(self._lines)
        return at_end and (self._padded or not self._has_final_newline)

    def _hunk(self, path: str) -> Hunk:
        """Read the hunk whose `@@` line is at the cursor."""
        start, numbers = self._at, NUMBERS.match(self._line())
        if self._line().startswith("@@@"):
            raise self._error("this is the diff of a merge. Make it against one parent")
        self._at += 1
        self._padded = False
        counts = (int(numbers["old"] or 1), int(numbers["new"] or 1)) if numbers else None
        lines = self._read_by_counts(*counts) if counts else None
        if lines is None:
            body = self._read_body()
            lines = self._fit_to_counts(body, *counts) if counts else None
            if lines is None:
                lines = self._recount_body(body, counts, path, start)
        return Hunk(int(numbers["start"]) if numbers else None, _with_line_ends(lines))

    def _read_by_counts(self, before: int, after: int) -> list[str] | None:
        """Read as many lines as the counts say, or return None if they do not fit.

        They do not fit if more changed lines follow, which git would silently drop.
        """
        at, lines, has_context = self._at, [], False
        while before > 0 or after > 0 or self._line(at).startswith("\\"):
            line = self._line(at) or " "
            if at >= len(self._lines) or not line.startswith(_MARKERS):
                return None
            # These lines are the next file's header, and not a removed and an added line.
            if has_context and self._starts_names(at) and self._line(at + 2).startswith("@@"):
                return None
            before, after = before - (line[0] in " -"), after - (line[0] in " +")
            has_context |= line[0] == " "
            lines.append(line)
            at += 1
        following = next((i for i in range(at, len(self._lines)) if self._lines[i]), at)
        is_mail_signature = self._in_mail and self._line(following) == "-- "
        ends = self._starts_names(following) or self._starts_signature(following)
        ends |= self._ends_in_notes(lines, following)
        goes_on = self._line(following).startswith(_MARKERS) and not (is_mail_signature or ends)
        if before or after or goes_on:
            return None
        self._at = following
        return lines

    def _read_body(self) -> list[str]:
        """Read all the lines that could belong to a hunk."""
        body: list[str] = []
        while self._at < len(self._lines) and self._line()[:1] in ("", *_MARKERS):
            if self._starts_signature(self._at) or self._starts_names(self._at):
                break
            # With wrong counts, only an empty line sets notes apart from the hunk.
            if body[-1:] == [""] and self._ends_in_notes(body, self._at):
                break
            body.append(self._line())
            self._at += 1
        return body

    def _fit_to_counts(self, body: list[str], before: int, after: int) -> list[str] | None:
        """Interpret the body's empty lines so that it meets the counts, if possible.

        An empty line is either spacing that someone added, or context whose leading space was
        stripped.
        """
        marked = [line for line in body if line]
        for lines, may_pad in ((marked, 0), (_without_trailing_blanks(body), MAX_STRIPPED_CONTEXT)):
            missing, also_missing = _missing(lines, before, after)
            if 0 <= missing <= may_pad and missing == also_missing:
                self._padded = missing > 0
                return lines + [" "] * missing
        return None

    def _recount_body(
        self, body: list[str], counts: tuple[int, int] | None, path: str, start: int
    ) -> list[str]:
        """Accept a body with the wrong counts, unless it seems to be cut off."""
        if not self._recount:
            raise self._error(
                f"this hunk of {path} does not have the lines that its @@ line counts. "
                "If the patch is cut off, get it again; if it was edited by hand, "
                "`enginekiln import` corrects the counts",
                start,
            )
        if self._has_edits_after_gap():
            raise self._error("this line of a hunk starts with none of ' ', '+' and '-'")
        lines = _without_trailing_blanks(body)
        if self._is_last():
            lacks_final_newline = not self._has_final_newline and self._at >= len(self._lines)
            missing = _missing(body, *counts) if counts else (0, 0)
            is_short = min(missing) >= 0 and max(missing) > 0
            in_change = lacks_final_newline and self._lines[-1].startswith(("+", "-"))
            looks_cut = in_change or (not self._miscounted and _looks_cut_off(body, *missing))
            in_header = lines and counts and lacks_final_newline and _ends_in_dashes(lines)
            if not lines or (is_short and looks_cut) or in_header:
                raise self._error(
                    f"the patch is cut off in this hunk of {path}. Get it again. If it is whole "
                    "and was edited by hand, correct this line's counts, or leave only `@@`",
                    start,
                )
            if is_short:
                note(
                    f"{self._source}:{start + 1}: the last hunk has fewer lines than it counts, "
                    "and is taken as edited by hand. Check that its end is not missing."
                )
        self._miscounted |= counts is not None
        return lines

    def _has_edits_after_gap(self) -> bool:
        """Say whether changed lines follow the text that ended the hunk."""
        if self._line().startswith(("@@", "--")):
            return False
        for at in range(self._at, len(self._lines)):
            if self._starts_file(at) or self._line(at).startswith("From "):
                return False
            if self._line(at).startswith(("+", "-", "@@")):
                return not self._starts_notes(at)
        return False


def _missing(lines: list[str], before: int, after: int) -> tuple[int, int]:
    """Return how many old and new lines a hunk lacks, compared with its counts."""
    markers = [line[:1] or " " for line in lines]
    context = markers.count(" ")
    return before - context - markers.count("-"), after - context - markers.count("+")


def _looks_cut_off(body: list[str], old_lines: int, new_lines: int) -> bool:
    """Say whether a hunk that lacks this many lines looks like the start of a longer one.

    A whole hunk has as much context below its change as above, or more near the top of a file.
    """
    markers = "".join(line[:1] or " " for line in body).replace("\\", "")
    above, below = (len(markers) - len(rest) for rest in (markers.lstrip(), markers.rstrip()))
    if not below or not markers.strip() or below not in (above, max(above, MAX_STRIPPED_CONTEXT)):
        return True
    if below < MAX_STRIPPED_CONTEXT:
        return min(old_lines, new_lines) > 0
    return min(old_lines, new_lines) >= below and old_lines + new_lines > 2 * below


def _ends_in_dashes(lines: list[str]) -> bool:
    """Say whether the last line could begin the next file's header, or a signature."""
    return lines[-1] in ("-", "--", "-- ", "---") or lines[-1].startswith("--- ")


def _without_trailing_blanks(body: list[str]) -> list[str]:
    end = len(body)
    while end and not body[end - 1].strip():
        end -= 1
    return [line or " " for line in body[:end]]


def _with_line_ends(lines: list[str]) -> tuple[str, ...]:
    """Add line ends, except before the marker for "No newline at end of file"."""
    ended: list[str] = []
    for line in lines:
        if line[0] != "\\":
            ended.append(line + "\n")
        elif ended:
            ended[-1] = ended[-1].removesuffix("\n")
    return tuple(ended)
