"""Reads a script's output and log for signs that it skipped an edit, or could not find a file."""

import re
from collections.abc import Iterable

from enginekiln.base.reporting import note, warn
from enginekiln.importer.scripts.container import Result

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
_FROM_APPLIER = re.compile(
    rf"{_FROM_PATCH.pattern}|can't find file to patch|No file to patch"
    r"|error: .*(patch|No such file)"
)
# An edit that is there already needs no repeat. "Not found, or already applied" is no such report.
_ALREADY = re.compile(r"(?<!or )\balready\b(?!.*\?)", re.I)
_SKIPS = re.compile(r"\b(?:skip\w*|no-?op)\b", re.I)
_COUNTS_SKIPS = re.compile(r"\b\d+ skipped\b(?![:=])|\bskipped *[:=] *\d+", re.I)
_PYTHON_WARNING = re.compile(r":\d+: \w+Warning: ")
_MAX_SIGNS = 40


def skipped(output: str) -> list[str]:
    """Return the lines which say that something failed, or was skipped although it is not there."""
    found, in_dry_run = [], False
    lines = [line[:1000] for line in re.sub(r"\x1b\[[\d;]*m", "", output).splitlines()]
    # If some edits were there already, a summary counts them as skipped.
    has_repeats = any(map(_ALREADY.search, lines))
    for line in lines:
        # `patch --dry-run` is how scripts ask whether a diff is there already.
        is_patch = _FROM_PATCH.match(line) is not None
        in_dry_run = line.startswith("checking file ") or (in_dry_run and is_patch)
        words = _COUNTS_SKIPS.sub("", line) if has_repeats else line
        words = _SKIPS.sub("", words) if _ALREADY.search(line) else words
        if not in_dry_run and not _PYTHON_WARNING.search(line) and _is_trouble(words):
            found.append(line.strip())
    return list(dict.fromkeys(found))


def _is_trouble(line: str) -> bool:
    words = _COUNTS_NONE.sub("", _NAME.sub("X", line))
    return bool(_CERTAIN.search(words) or (_UNLESS_DONE.search(words) and not _DONE.search(words)))


def signs_of_a_partial_run(result: Result, written: Iterable[str] = ()) -> list[str]:
    """List what shows that a command which exited with 0 has made only some of its edits.

    `written` are the files that it left in the engine.
    """
    signs = [f"`{command}` failed" for command in result.failures]
    said = skipped(result.output)
    if result.logged("failed") and not signs:
        # Another try got each diff in, so the complaints of `patch` and git are outdated.
        return [line for line in said if not _FROM_APPLIER.match(line)][:_MAX_SIGNS]
    signs += [f"it left {path}" for path in written if path.endswith(".rej")]
    return [*signs, *said][:_MAX_SIGNS]


def partial_run_error(signs: list[str]) -> str:
    """Explain, as the end of a sentence about a script or a step, why its edits are refused."""
    return (
        "may have run only in part:"
        + "".join(f"\n  {sign}" for sign in signs)
        + "\nImport it on the release that it was written for. If the edits that it did make are "
        "all that you need, add --force"
    )


def report_doubts(subject: object, result: Result) -> bool:
    """Warn of skipped work, which --force accepted, and note fuzz. Say whether any was skipped."""
    for sign in (signs := signs_of_a_partial_run(result)):
        warn(f"{subject} may have run only in part: {sign}")
    for line in dict.fromkeys(re.findall(r"Hunk #\d+ succeeded .*with fuzz.*", result.output)):
        note(f"{subject} used fuzz, so read the patch: {line}")
    return bool(signs)


def missed(output: str) -> str:
    """Return the lines about files that could not be opened."""
    return "\n".join(line for line in output.splitlines() if "No such file" in line)


def count_complaints(output: str) -> int:
    """Count the complaints that a file, a variable or an argument is missing."""
    pattern = r"No such file|find file to patch|missing|KeyError|IndexError|unbound|usage"
    return len(re.findall(pattern, output, re.I))
