"""Keeps an executor's processes running, through supervisord."""

import fcntl
import json
import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress

from enginekiln.base.errors import InputError
from enginekiln.commands.executor.layout import Layout
from enginekiln.commands.executor.programs import Program, daemon
from enginekiln.commands.executor.software import Software

_STOP_SECONDS = 60


def _escaped(text: str) -> str:
    """supervisord expands `%`, and takes a `;` or `#` after a space for a comment."""
    return text.replace("%", "%%").replace(" ;", " '';").replace(" #", " ''#")


def _config(software: Software, layout: Layout, programs: list[Program]) -> str:
    # It runs in the folder, and the keepers read the commands from files, which need no escaping.
    socket = layout.sockets / "supervisor"
    text = (
        "[supervisord]\nnodaemon=true\nsilent=true\npidfile=run/pid\nchildlogdir=logs\n"
        "logfile=logs/supervisor.log\nlogfile_maxbytes=5MB\nlogfile_backups=1\nminfds=4096\n"
        f"[unix_http_server]\nfile={socket}\n[supervisorctl]\nserverurl=unix://{socket}\n"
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
    """Start the supervisor alone. `control` starts the programs."""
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
    while not (layout.run / "pid").exists():
        if process.poll() is not None:
            raise InputError(f"the supervisor did not start: {last_words(layout, 'start')}")
        time.sleep(0.05)


def control(software: Software, layout: Layout, *words: str) -> str:
    command = ["-m", "supervisor.supervisorctl", "-c", "run/supervisor.conf", *words]
    return subprocess.run(
        [*software.python, *command],
        cwd=layout.folder,
        env=software.environment,
        capture_output=True,
        text=True,
        check=False,
    ).stdout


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
        if is_running(layout):
            with suppress(ProcessLookupError, FileNotFoundError):
                os.kill(int((layout.run / "pid").read_text()), ending)
        deadline = time.monotonic() + _STOP_SECONDS
        while is_running(layout) and time.monotonic() < deadline:
            time.sleep(0.05)
    for command in layout.run.glob("*.json"):
        with command.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)


def last_words(layout: Layout, name: str) -> str:
    log = layout.logs / f"{name}.log"
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
    return f"{lines[-1] if lines else 'it said nothing'}\nSee {log}"
