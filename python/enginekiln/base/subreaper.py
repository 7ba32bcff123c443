"""Runs a program so that nothing which it starts can outlive it, or outlive our own parent.

    python subreaper.py PARENT_PID COMMAND...

A subreaper adopts every orphan below it, even one in a session of its own, so it can kill them all.
As a program, this passes signals on to the command, and exits with its code as a shell reports it.
It is run as a single file, so it imports nothing from enginekiln.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
KILL_ALL = signal.SIGUSR1  # Makes the program kill the command and all below it.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def children(parent: int) -> list[int]:
    """List a process's children, which include the orphans that it has adopted."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == parent:
                found.append(int(status.parent.name))
    return found


def start(
    command: Sequence[str],
    environment: Mapping[str, str] | None,
    watched: Collection[int],
    parent: int,
    on_parents_death: int,
) -> "subprocess.Popen[bytes] | None":
    """Become a subreaper and start the command, or return None if `parent` has died already.

    The `watched` signals are blocked from then on, so that the caller can wait for them.
    """

    def prepare() -> None:
        for number in watched:  # A shell's background job starts with some of them ignored.
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, watched)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, on_parents_death)
    if os.getppid() != parent:
        return None
    return subprocess.Popen(command, env=environment, preexec_fn=prepare)  # noqa: PLW1509


def reap(child: int) -> int | None:
    """Collect every process that has ended. Return the exit code of `child`, if it is one."""
    ended = {}
    with suppress(ChildProcessError):
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            ended[result[0]] = os.waitstatus_to_exitcode(result[1])
    return ended.get(child)


def kill_orphans() -> None:
    """Kill every process below this one, and wait until they are gone."""
    while orphans := children(os.getpid()):
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def _main(parent: int, command: Sequence[str]) -> int:
    watched = {*PASSED_ON, KILL_ALL, signal.SIGCHLD}
    try:
        if not (child := start(command, None, watched, parent, KILL_ALL)):
            return 1
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while (code := reap(child.pid)) is None:
        if (received := signal.sigwait(watched)) != signal.SIGCHLD:
            os.kill(child.pid, signal.SIGKILL if received == KILL_ALL else received)
    kill_orphans()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1]), sys.argv[2:]))
