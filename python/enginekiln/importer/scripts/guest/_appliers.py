"""Runs `patch`, `git apply` or `git am`, and logs whether the diff went in, and what it did.

A script can hide such a failure with `|| true` and `2>/dev/null`, and still exit with 0.
"""

import json
import os
import re
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import PurePath

from _stubs import log

_HOST_PATH = "/usr/bin:/bin"
# With these options, the program only asks a question, or tidies up.
_NO_EDIT = {"--dry-run", "--check", "--stat", "--numstat", "--summary", "--version", "--abort"}
_TAKES_BACK = {"-R", "--reverse"}  # The diff may not be there, so a failure means nothing.
_HEADER = re.compile(r"(?m)^(?:---|\+\+\+|rename from|rename to) ([^\s\0]+)")
_ONLY_IF_THERE = {"patch": ["--reverse", "--dry-run", "--force"], "git": ["--reverse", "--check"]}


def _input_position() -> int | None:
    """Return how far standard input has been read, or None if it is no file."""
    return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None


def _diff_identity(arguments: list[str], start: int | None) -> str | None:
    """Name the diff by its file's inode, so that a second try with another program matches."""
    named = (word.removeprefix("--input=") for word in arguments if not word.endswith(".py"))
    if files := [path for path in named if os.path.isfile(path)]:
        return f"{os.stat(files[-1]).st_ino}+0"
    # A deleted file, such as a heredoc, may pass its inode on to another.
    return f"{os.fstat(0).st_ino}+{start}" if start is not None and os.fstat(0).st_nlink else None


def _is_there_already(command: list[str], start: int | None) -> bool:
    """Say whether the whole diff fits backwards. The command began to read its input at `start`."""
    if start is not None:
        os.lseek(0, start, os.SEEK_SET)
    words = [word for word in command if word not in ("-N", "--forward", "--reject")]
    probe = [*words, *_ONLY_IF_THERE[command[0]]]
    return not subprocess.run(probe, capture_output=True, check=False).returncode


def _diff_files(command: list[str]) -> list[str]:
    """List the arguments that name a diff."""
    named = (word.removeprefix("--input=") for word in command[1:] if not word.endswith(".py"))
    return [path for path in named if os.path.isfile(path) and _HEADER.search(_read(path))]


def _read(path: str) -> str:
    with open(path, errors="surrogateescape") as file:
        return file.read()


def _possible_targets(command: list[str], diff: str) -> set[str]:
    """List all paths that the diff's headers may mean, with any `-p` and any folder."""
    folders = [os.getcwd()]
    for word in command[1:]:
        folders += filter(os.path.isdir, [os.path.abspath(re.sub("^(--directory=|-d)", "", word))])
    folders += [str(parent) for folder in folders for parent in PurePath(folder).parents]
    names = (name.split("/") for name in _HEADER.findall(diff) if name != "/dev/null")
    tails = {"/".join(parts[at:]) for parts in names for at in range(len(parts))}
    paths = {os.path.join(folder, tail.lstrip("/")) for folder in folders for tail in tails}
    return set(map(os.path.abspath, (*paths, *command[1:])))


def _contents(paths: set[str]) -> dict[str, tuple[str, bool] | None]:
    """Read these files: each one's bytes as Latin-1 text, and whether it is executable."""
    found: dict[str, tuple[str, bool] | None] = dict.fromkeys(paths)
    for path in filter(os.path.isfile, paths):
        with suppress(OSError), open(path, encoding="latin-1", newline="") as file:
            found[path] = file.read(), bool(os.stat(path).st_mode & stat.S_IXUSR)
    return found


def _apply(command: list[str]) -> int:
    """Run one command, and log its outcome and the files that it changed."""
    identity = _diff_identity(command[1:], start := _input_position())
    files, piped = _diff_files(command), None
    if files:
        diff = _read(files[-1])
    elif start is not None:
        diff = os.fsdecode(os.pread(0, os.fstat(0).st_size, start))
    else:
        diff = os.fsdecode(piped := sys.stdin.buffer.read())
    before = _contents(targets := _possible_targets(command, diff))
    code = _run(command, piped)
    changed = {p: (before[p], file) for p, file in _contents(targets).items() if file != before[p]}
    log("diff", json.dumps([int((identity or "0").partition("+")[0]), changed]))
    if _TAKES_BACK.isdisjoint(command):
        text = f"{identity or os.getpid()} {' '.join(command)}"
        log("failed" if code else "worked", text)
        if code == 1 and identity and _is_there_already(command, start):
            log("worked", text)
    return code


def _run(command: list[str], piped: bytes | None = None) -> int:
    try:
        return subprocess.run(command, input=piped, check=False).returncode
    except FileNotFoundError:
        print(f"{command[0]}: command not found", file=sys.stderr)
        return 127


def main(command: list[str]) -> int:
    os.environ["PATH"] = _HOST_PATH
    if not _NO_EDIT.isdisjoint(command):
        return _run(command)
    if command[0] != "git" or len(files := _diff_files(command)) < 2:
        return _apply(command)
    # git applies its files in turn, and stops at one that fails. Do the same, to log each one.
    options = [word for word in command if word not in files]
    return next(filter(None, (_apply([*options, file]) for file in files)), 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
