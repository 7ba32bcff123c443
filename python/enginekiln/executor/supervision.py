"""Starts, queries and stops the supervisord that keeps an executor's processes running."""

import fcntl
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import time
import xmlrpc.client
from contextlib import suppress
from pathlib import Path
from typing import Any

from enginekiln.base.errors import InputError
from enginekiln.executor import software
from enginekiln.executor.paths import Paths
from enginekiln.executor.programs import Program

_STOP_SECONDS = 60
_MAX_CRASHES = 3  # On a slow machine, one program may give up waiting for another, and restart.


def _escaped(text: str) -> str:
    """Escape a command for supervisord, which expands `%` and reads ` ;` and ` #` as comments."""
    return text.replace("%", "%%").replace(" ;", " '';").replace(" #", " ''#")


def _config(paths: Paths, programs: list[Program]) -> str:
    # To avoid escaping, paths are relative, and each subreaper reads its command from a file.
    text = (
        "[supervisord]\nnodaemon=true\nsilent=true\npidfile=run/pid\nchildlogdir=logs\n"
        "logfile=logs/supervisor.log\nlogfile_maxbytes=5MB\nlogfile_backups=1\nminfds=4096\n"
        f"[unix_http_server]\nfile={paths.sockets}/supervisor\n"
        "[rpcinterface:supervisor]\n"
        "supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
    )
    for priority, program in enumerate(programs):
        command = shlex.join([*software.daemon("subreaper"), f"run/{program.name}.json"])
        text += (
            f"[program:{program.name}]\ncommand={_escaped(command)}\npriority={priority}\n"
            "autostart=false\nautorestart=true\nstartsecs=0\nstopwaitsecs=20\nredirect_stderr=true\n"
            f"stdout_logfile=logs/{program.name}.log\n"
            "stdout_logfile_maxbytes=5MB\nstdout_logfile_backups=1\n"
        )
    return text


def launch(paths: Paths, programs: list[Program]) -> None:
    """Start the supervisor and tell it the programs. Each program then waits for `start`."""
    for program in programs:
        (paths.run / f"{program.name}.json").write_text(json.dumps(program._asdict()))
    (paths.run / "supervisor.conf").write_text(_config(paths, programs))
    with (paths.run / "alive").open("w") as alive, (paths.logs / "start.log").open("w") as log:
        # The supervisor inherits this lock. Unlike a process id, it cannot outlast the process.
        fcntl.flock(alive, fcntl.LOCK_SH)
        python = [software.program(software.PYTHON), "-I"]
        process = subprocess.Popen(
            [*python, "-m", "supervisor.supervisord", "-c", "run/supervisor.conf"],
            cwd=paths.root,
            env=software.ENVIRONMENT,
            stdin=alive,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while not supervisor_pid(paths):
        if process.poll() is not None:
            raise InputError(f"the supervisor did not start: {log_tail(paths, 'start')}")
        time.sleep(0.05)


def supervisor_pid(paths: Paths) -> int | None:
    """Return the supervisor's process id, or None until it has written it."""
    with suppress(FileNotFoundError, ValueError):
        return int((paths.run / "pid").read_text())
    return None


class _SocketTransport(xmlrpc.client.Transport):
    """Carries XML-RPC over a Unix socket that is connected already."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._over_link = http.client.HTTPConnection("localhost")
        self._over_link.sock, self._over_link.auto_open = link, 0

    def make_connection(self, host: object) -> http.client.HTTPConnection:
        return self._over_link


def _call(paths: Paths, method: str, *arguments: str | bool) -> Any:  # noqa: ANN401 - XML-RPC
    """Call a method of the supervisor's XML-RPC interface."""
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(os.fspath(paths.sockets / "supervisor"))
            proxy = xmlrpc.client.ServerProxy("http://localhost/RPC2", _SocketTransport(link))
            return getattr(proxy.supervisor, method)(*arguments)
    except (OSError, http.client.HTTPException, xmlrpc.client.Error) as error:
        raise InputError(
            f"the supervisor does not answer: {error}\nSee {paths.logs / 'supervisor.log'}"
        ) from None


def start(paths: Paths, name: str) -> None:
    _call(paths, "startProcess", name, False)


def states(paths: Paths) -> dict[str, str]:
    """Return each program's state by its name.

    The supervisor restarts a failed program at once, and so always calls it running. The `.failed`
    file of the program's subreaper shows that it is in fact restarting.
    """
    listed = {info["name"]: info["statename"] for info in _call(paths, "getAllProcessInfo")}
    failed = {path.stem for path in paths.run.glob("*.failed")}
    return {name: "restarting" if name in failed else s.lower() for name, s in listed.items()}


def crashing(paths: Paths) -> list[str]:
    """List the programs that keep ending without being asked to."""
    tallies = paths.run.glob("*.endings")
    return [tally.stem for tally in tallies if tally.stat().st_size >= _MAX_CRASHES]


def run_once(paths: Paths, purpose: str, *command: str | Path) -> None:
    """Run a set-up command. It holds a lock that `shut_down` waits for, as it may outlive us."""
    with (paths.run / "once.json").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        software.run(purpose, *command, cwd=paths.root, stdin=held.fileno())


def is_running(paths: Paths) -> bool:
    """Say whether the supervisor is alive, by testing the lock that it holds."""
    try:
        with (paths.run / "alive").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def shut_down(paths: Paths) -> None:
    """Stop the supervisor, and wait until every program has ended."""
    # Each subreaper ends its program when the supervisor dies, so even SIGKILL leaves nothing.
    for request in (signal.SIGTERM, signal.SIGKILL):
        deadline, sent = time.monotonic() + _STOP_SECONDS, False
        while is_running(paths) and time.monotonic() < deadline:
            if not sent and (pid := supervisor_pid(paths)):
                with suppress(ProcessLookupError):
                    os.kill(pid, request)
                sent = True
            time.sleep(0.05)
    for command in paths.run.glob("*.json"):
        with command.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)


def log_tail(paths: Paths, name: str) -> str:
    """Return the last line of a program's log, and the log's path."""
    log = paths.logs / f"{name}.log"
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"{lines[-1] if lines else 'it said nothing'}\nSee {log}"
