"""Runs one of the executor's programs, and kills everything that it started when it ends.

Without this, a killed worker would leave its action running, and holding a GPU. The argument is a
JSON file with the program's command and environment.
"""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

_GRACE_SECONDS = 15
_STEADY_SECONDS = 3  # A program that has run this long counts as started.


def _run(command: list[str], environment: dict[str, str], failed: Path) -> None:
    """Run the command until it ends or we are asked to stop. If it ends unasked, mark `failed`."""
    # The executor keeps a copy of that one module beside its copy of this file.
    sys.path.insert(0, os.path.dirname(__file__))
    from enginekiln.base import subreaper  # noqa: PLC0415

    watched = {signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM}
    supervisor = int(failed.with_name("pid").read_text())
    if not (child := subreaper.start(command, environment, watched, supervisor, signal.SIGTERM)):
        return
    signal.alarm(_STEADY_SECONDS)
    stopping = False
    while subreaper.reap(child.pid) is None:
        if (received := signal.sigwait(watched)) == signal.SIGTERM:
            stopping = True
            # PostgreSQL takes SIGTERM as a request to wait for its clients.
            os.kill(child.pid, signal.SIGINT)
            signal.alarm(_GRACE_SECONDS)
        elif received == signal.SIGALRM and stopping:
            os.kill(child.pid, signal.SIGKILL)
        elif received == signal.SIGALRM:
            failed.unlink(missing_ok=True)
    subreaper.kill_orphans()
    # A request to stop may have come in the same moment in which the program ended.
    if not stopping and signal.SIGTERM not in signal.sigpending():
        failed.touch()
        with failed.with_suffix(".endings").open("a") as tally:  # Its size counts the crashes.
            tally.write("|")
        time.sleep(1)  # The supervisor restarts us at once, so slow a crash loop down.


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
