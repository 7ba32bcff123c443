"""Reads a script's output for signs that it skipped an edit, or could not find a file."""

import re

from enginekiln.base.reporting import note, warn

# Words that always mean trouble.
_VERDICT = (
    r"skipp(?:ed|ing)|failed|missed|ignored|rejected|unmatched|no such|no match\w*|no-?op"
    r"|not (?:found|appl\w+|present|patched|match\w*|installed)|(?:could|did) ?n.?t"
)
# Words that mean trouble unless the line also reports success.
_STATE = r"missing|unable|cannot|can.t|does not"
# Words that mean trouble only as a label. They also describe edits, as in "skip empty batches".
_LABEL = r"warn(?:ings?)?|skips?|fail(?:ures?|s)?|errors?|miss(?:es)?"
_ANY = rf"(?:{_VERDICT}|{_STATE}|{_LABEL})"
_NONE = r"(?:0|no|none|zero|nothing|without|\[\])"
# A count of zero, as in "0 failed" or "skipped: none".
_COUNTS_NONE = re.compile(
    rf"\b{_ANY}(?: \w+)? *[:=] *{_NONE}(?![\w.]| (?!{_ANY})[a-z]+\b(?![:=]))|\b{_ANY} 0(?![\w.])"
    rf"|(?<![\w#.=]){_NONE} (?:(?!{_ANY})[\w()]+ ){{0,2}}{_ANY}\b(?![:=] *[1-9])(?: or {_ANY})?",
    re.I,
)
_CERTAIN = re.compile(
    rf"\b(?i:{_VERDICT})\b|\b(?:WARN(?:ING)?|SKIP|FAIL|ERROR|MISS(?:ING)?)\b"
    rf"|(?i:\b{_ANY} *(?:[]:!]|=(?!=)|$))"
    r"|(?i:\b[1-9]\d* (?:\w+ )?(?:warning|error|failure|skip|missing)s?\b)"
)
_UNLESS_DONE = re.compile(rf"\b(?:{_STATE})\b|^\W*(?:\[.*?\] *)?(?:{_LABEL})\b", re.I)
# A path, an identifier, a tag such as `fix-skip-empty`, or a quotation.
_NAME = re.compile(r"(?!no-op\b)\w+(?:[/._-]+\w+)+|`[^`]*`|(?<!\w)'[^']*'|\"[^\"]*\"", re.I)
_DONE = re.compile(
    r"(?<!already )(?<!\b0 )\b(?:applied|patched|ok|done|fixed|added)\b|[✓✔✅]", re.I
)
_FROM_PATCH = re.compile(r"Hunk #|\d+ out of|(Unr|R)eversed |Skipping patch|Apply anyway|The next")
_MAX_WARNINGS = 40


def skipped(output: str) -> list[str]:
    """Return the lines which say that something was skipped or failed."""
    found, in_dry_run = [], False
    for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines():
        # `patch --dry-run` is how scripts ask whether a diff is there already.
        is_patch = _FROM_PATCH.match(line) is not None
        in_dry_run = line.startswith("checking file ") or (in_dry_run and is_patch)
        if not in_dry_run and _is_trouble(line[:1000]):
            found.append(line.strip())
    return list(dict.fromkeys(found))


def _is_trouble(line: str) -> bool:
    words = _COUNTS_NONE.sub("", _NAME.sub("X", line))
    return bool(_CERTAIN.search(words) or (_UNLESS_DONE.search(words) and not _DONE.search(words)))


def report_doubts(subject: object, output: str) -> bool:
    """Warn of skipped work and note fuzzy hunks in an output. Say whether work was skipped."""
    for line in (lines := skipped(output))[:_MAX_WARNINGS]:
        warn(f"{subject} may have run only in part: {line}")
    for line in dict.fromkeys(re.findall(r"Hunk #\d+ succeeded .*with fuzz.*", output)):
        note(f"{subject} used fuzz, so read the patch: {line}")
    return bool(lines)


def missed(output: str) -> str:
    """Return the lines about files that could not be opened."""
    return "\n".join(line for line in output.splitlines() if "No such file" in line)


def count_complaints(output: str) -> int:
    """Count the complaints that a file, a variable or an argument is missing."""
    pattern = r"No such file|find file to patch|missing|KeyError|IndexError|unbound|usage"
    return len(re.findall(pattern, output, re.I))
