"""Keeps an executor's processes running, through supervisord."""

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
from enginekiln.executor.layout import Layout
from enginekiln.executor.programs import Program, daemon
from enginekiln.executor.software import Software

_STOP_SECONDS = 60


def _escaped(text: str) -> str:
    """supervisord expands `%`, and takes a `;` or `#` after a space for a comment."""
    return text.replace("%", "%%").replace(" ;", " '';").replace(" #", " ''#")


def _config(software: Software, layout: Layout, programs: list[Program]) -> str:
    # It runs in the folder, and the keepers read the commands from files, which need no escaping.
    text = (
        "[supervisord]\nnodaemon=true\nsilent=true\npidfile=run/pid\nchildlogdir=logs\n"
        "logfile=logs/supervisor.log\nlogfile_maxbytes=5MB\nlogfile_backups=1\nminfds=4096\n"
        f"[unix_http_server]\nfile={layout.sockets}/supervisor\n"
        "[rpcinterface:supervisor]\n"
        "supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface\n"
    )
    for priority, program in enumerate(programs):
        command = shlex.join([*daemon(software, "keeper"), f"run/{program.name}.json"])
        text += (
            f"[program:{program.name}]\ncommand={_escaped(command)}\npriority={priority}\n"
            "autostart=false\nautorestart=true\nstartsecs=0\nstopwaitsecs=20\nredirect_stderr=true\n"
            f"stdout_logfile=logs/{program.name}.log\n"
            "stdout_logfile_maxbytes=5MB\nstdout_logfile_backups=1\n"
        )
    return text


def launch(software: Software, layout: Layout, programs: list[Program]) -> None:
    """Start the supervisor alone. `start` starts the programs."""
    for program in programs:
        (layout.run / f"{program.name}.json").write_text(json.dumps(program._asdict()))
    (layout.run / "supervisor.conf").write_text(_config(software, layout, programs))
    with (layout.run / "alive").open("w") as alive, (layout.logs / "start.log").open("w") as log:
        # The lock lasts as long as the supervisor does, which a process number cannot promise.
        fcntl.flock(alive, fcntl.LOCK_SH)
        process = subprocess.Popen(
            [*software.python, "-m", "supervisor.supervisord", "-c", "run/supervisor.conf"],
            cwd=layout.folder,
            env=software.environment,
            stdin=alive,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while not process_number(layout):
        if process.poll() is not None:
            raise InputError(f"the supervisor did not start: {last_words(layout, 'start')}")
        time.sleep(0.05)


def process_number(layout: Layout) -> int | None:
    """None until the supervisor has written it."""
    with suppress(FileNotFoundError, ValueError):
        return int((layout.run / "pid").read_text())
    return None


class _SocketTransport(xmlrpc.client.Transport):
    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._over_link = http.client.HTTPConnection("localhost")
        self._over_link.sock, self._over_link.auto_open = link, 0

    def make_connection(self, host: object) -> http.client.HTTPConnection:
        return self._over_link


def _call(layout: Layout, method: str, *arguments: str | bool) -> Any:  # noqa: ANN401 - XML-RPC
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(os.fspath(layout.sockets / "supervisor"))
            proxy = xmlrpc.client.ServerProxy("http://localhost/RPC2", _SocketTransport(link))
            return getattr(proxy.supervisor, method)(*arguments)
    except (OSError, http.client.HTTPException, xmlrpc.client.Error) as error:
        raise InputError(
            f"the supervisor does not answer: {error}\nSee {layout.logs / 'supervisor.log'}"
        ) from None


def start(layout: Layout, programs: list[Program]) -> None:
    for program in programs:
        _call(layout, "startProcess", program.name, False)


def states(layout: Layout) -> dict[str, str]:
    """A keeper runs again at once, so it is the one to say that its program keeps ending."""
    listed = {info["name"]: info["statename"] for info in _call(layout, "getAllProcessInfo")}
    failed = {path.stem for path in layout.run.glob("*.failed")}
    return {name: "restarting" if name in failed else s.lower() for name, s in listed.items()}


def endings(layout: Layout) -> dict[str, int]:
    """How often each program has ended unasked."""
    return {path.stem: path.stat().st_size for path in layout.run.glob("*.endings")}


def run_once(software: Software, layout: Layout, what: str, *command: str | Path) -> None:
    """It outlives a caller that is killed, so it holds a lock that `shut_down` waits for."""
    with (layout.run / "once.json").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        software.run(what, *command, folder=layout.folder, stdin=held.fileno())


def is_running(layout: Layout) -> bool:
    try:
        with (layout.run / "alive").open() as alive:
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def shut_down(layout: Layout) -> None:
    # Each keeper ends its program when the supervisor dies, so the second step leaves nothing.
    for ending in (signal.SIGTERM, signal.SIGKILL):
        deadline, sent = time.monotonic() + _STOP_SECONDS, False
        while is_running(layout) and time.monotonic() < deadline:
            if not sent and (number := process_number(layout)):
                with suppress(ProcessLookupError):
                    os.kill(number, ending)
                sent = True
            time.sleep(0.05)
    for command in layout.run.glob("*.json"):
        with command.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)


def last_words(layout: Layout, name: str) -> str:
    log = layout.logs / f"{name}.log"
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"{lines[-1] if lines else 'it said nothing'}\nSee {log}"
