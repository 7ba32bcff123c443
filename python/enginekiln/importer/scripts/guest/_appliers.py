"""Runs `patch`, `git apply` or `git am`, and logs whether the diff went in.

A script can hide such a failure with `|| true` and `2>/dev/null`, and still exit with 0.
"""

import os
import stat
import subprocess
import sys

from _stubs import log

_HOST_PATH = "/usr/bin:/bin"
# With these options, the program only asks a question or tidies up.
_NO_EDIT = {"--dry-run", "--check", "--stat", "--numstat", "--summary", "--version", "--abort"}
_ONLY_IF_THERE = {"patch": ["--reverse", "--dry-run", "--force"], "git": ["--reverse", "--check"]}


def _identity(arguments: list[str]) -> str:
    """Name the diff by its file's inode, so that a second try with another program matches."""
    named = (word.removeprefix("--input=") for word in arguments if not word.endswith(".py"))
    files = [os.stat(path) for path in named if os.path.isfile(path)]
    regular = [
        each for each in (os.fstat(0), *files) if stat.S_ISREG(each.st_mode) and each.st_nlink
    ]
    return str(regular[-1].st_ino) if regular else f"process-{os.getpid()}"


def _is_there_already(command: list[str], variables: dict[str, str]) -> bool:
    """Say whether the whole diff fits backwards."""
    if stat.S_ISREG(os.fstat(0).st_mode):
        os.lseek(0, 0, os.SEEK_SET)
    words = [word for word in command if word not in ("-N", "--forward", "--reject")]
    probe = [*words, *_ONLY_IF_THERE[command[0]]]
    return not subprocess.run(probe, env=variables, capture_output=True, check=False).returncode


def main(command: list[str]) -> int:
    variables, identity = os.environ | {"PATH": _HOST_PATH}, _identity(command[1:])
    try:
        code = subprocess.run(command, env=variables, check=False).returncode
    except FileNotFoundError:
        print(f"{command[0]}: command not found", file=sys.stderr)
        code = 127
    # A script takes a diff back to find out whether it is there.
    if _NO_EDIT.isdisjoint(command) and {"-R", "--reverse"}.isdisjoint(command):
        text = f"{identity} {' '.join(command)}"
        log("failed" if code else "worked", text)
        can_read_again = not identity.startswith("process")
        if code == 1 and can_read_again and _is_there_already(command, variables):
            log("worked", text)
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
