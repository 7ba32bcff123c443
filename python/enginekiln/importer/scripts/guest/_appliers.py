"""Runs `patch`, `git apply` or `git am`, and logs whether the diff went in.

A script can hide such a failure with `|| true` and `2>/dev/null`, and still exit with 0.
"""

import os
import stat
import subprocess
import sys

from _stubs import log

_HOST_PATH = "/usr/bin:/bin"
# With these options, the program only asks a question, tidies up, or takes back what may be there.
_NO_EDIT = {"--dry-run", "--check", "--stat", "--numstat", "--summary", "--version", "--abort"}
_NO_EDIT |= {"-R", "--reverse"}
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


def main(command: list[str]) -> int:
    os.environ["PATH"] = _HOST_PATH
    identity = _diff_identity(command[1:], start := _input_position())
    try:
        code = subprocess.run(command, check=False).returncode
    except FileNotFoundError:
        print(f"{command[0]}: command not found", file=sys.stderr)
        code = 127
    if _NO_EDIT.isdisjoint(command):
        text = f"{identity or os.getpid()} {' '.join(command)}"
        log("failed" if code else "worked", text)
        if code == 1 and identity and _is_there_already(command, start):
            log("worked", text)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
