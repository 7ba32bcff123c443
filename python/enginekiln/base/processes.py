"""Runs other programs, which inherit our folder locks."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from enginekiln.base.disk_space import raise_if_full
from enginekiln.base.locking import held_descriptors
from enginekiln.base.reporting import detail
from enginekiln.base.text import decode

Command = Sequence[str | Path]
# Returns the path of a program such as "zstd", and may download it first.
FindProgram = Callable[[str], str | Path]


def run(
    command: Command,
    *,
    stdin: bytes = b"",
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run a program to its end, and capture its output. The caller checks the exit code.

    A failure for lack of disk space is raised here.
    """
    # Not the arguments, which may hold a URL with a password.
    detail(f"Running {os.path.basename(command[0])}")
    result = subprocess.run(
        command,
        input=stdin,
        cwd=cwd,
        env=env,
        capture_output=True,
        check=False,
        pass_fds=held_descriptors(),
    )
    if result.returncode:
        raise_if_full(decode(result.stderr), cwd)
    return result
