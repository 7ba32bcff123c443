"""Runs one of the executor's programs, and kills everything that it started when it ends.

Without this, a killed worker would leave its action running, and holding a GPU. The argument is a
JSON file with the program's command and environment.
"""

import ctypes
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 15
_STEADY_SECONDS = 3  # A program that has run this long counts as started.
_prctl = ctypes.CDLL(None).prctl


def _children() -> list[int]:
    """List this process's children, which include the orphans that it has adopted."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(status.parent.name))
    return found


def _run(command: list[str], environment: dict[str, str], failed: Path) -> None:
    """Run the command until it ends or we are asked to stop. If it ends unasked, mark `failed`."""
    watched = {signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM}

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != int(failed.with_name("pid").read_text()):
        return  # The supervisor died before that call, so no signal will come.
    child = subprocess.Popen(command, env=environment, preexec_fn=prepare)  # noqa: PLW1509
    signal.alarm(_STEADY_SECONDS)
    stopping = False
    while (received := signal.sigwait(watched)) != signal.SIGCHLD or not _reaped(child.pid):
        if received == signal.SIGTERM:
            stopping = True
            # PostgreSQL takes SIGTERM as a request to wait for its clients.
            os.kill(child.pid, signal.SIGINT)
            signal.alarm(_GRACE_SECONDS)
        elif received == signal.SIGALRM and stopping:
            os.kill(child.pid, signal.SIGKILL)
        elif received == signal.SIGALRM:
            failed.unlink(missing_ok=True)
    while orphans := _children():
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    if not stopping:
        failed.touch()
        with failed.with_suffix(".endings").open("a") as tally:  # Its size counts the crashes.
            tally.write("|")
        time.sleep(1)  # The supervisor restarts us at once, so slow a crash loop down.


def _reaped(child: int) -> bool:
    """Collect every process that has ended, and say whether `child` is one."""
    ended = []
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.append(pid)
    return child in ended


def main(path: Path) -> None:
    with path.open() as file:
        # `supervision.shut_down` waits for this lock.
        fcntl.flock(file, fcntl.LOCK_EX)
        program = json.load(file)
        inherited = {key: value for key, value in os.environ.items() if "SUPERVISOR" not in key}
        environment = inherited | (program["environment"] or {})
        _run(program["command"], environment, path.with_suffix(".failed"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
