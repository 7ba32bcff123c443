"""Starts and stops an executor, and cleans up after one that was killed."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from enginekiln.base import atomic, subreaper
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive
from enginekiln.base.reporting import say
from enginekiln.executor import certificates, programs, software, status, supervision
from enginekiln.executor.activity import Activity
from enginekiln.executor.address import Address
from enginekiln.executor.buildbox import SANDBOX_RUNNER, find_buildbox
from enginekiln.executor.grid_config import grid_config
from enginekiln.executor.paths import Paths
from enginekiln.executor.sandbox import Sandbox, find_sandbox
from enginekiln.executor.settings import Settings

_IDLE_SECONDS = 90  # How long a start waits while no process does any work.
_SECONDS_BETWEEN_NOTES = 60
# The socket on which each of these programs listens once it is ready.
_SOCKETS = {"redis": "redis", "server": "grid", "worker-cache": "cache"}


def start(paths: Paths, settings: Settings, credentials: Path | None = None) -> None:
    """Start the executor, unless it runs with these settings. A failed start leaves no process."""
    _claim(paths)
    with exclusive(paths.run):
        if supervision.is_running(paths) and not paths.in_transition.exists():
            if settings == Settings.read(paths.root) and not credentials:
                return
            raise InputError(
                f"the executor in {paths.root} runs with other settings. "
                "Run `enginekiln executor stop` first, or give --dir another folder."
            )
        _stop_and_clean(paths)
        if settings.serves:
            settings.address.require_free()
        else:
            _prepare_to_join(paths, settings, credentials)
        software.program(software.PYTHON)  # Downloads the executor's programs, if need be.
        buildbox = find_buildbox() if programs.planned_workers(settings) else None
        try:
            _launch(buildbox, paths, settings)
        except BaseException:
            _stop_and_clean(paths)
            raise
        settings.write(paths.root)
        paths.in_transition.unlink()


def join(paths: Paths, options: Mapping[str, object], credentials: Path | None) -> None:
    """Start workers for a server on another machine."""
    saved = Settings.read(paths.root) or Settings(serves=False, jobs=0)
    if saved.serves:
        raise InputError(f"{paths.root} holds a server. Give --dir another folder.")
    start(paths, saved.updated(options)._replace(tls=bool(credentials)), credentials)


def stop(paths: Paths) -> bool:
    """Stop the executor, and say whether it was running."""
    if not paths.marker.exists():
        return False
    with exclusive(paths.run):
        was_running = supervision.is_running(paths)
        _stop_and_clean(paths)
    return was_running


def _claim(paths: Paths) -> None:
    """Mark the folder as an executor's. A start deletes files there, so refuse one in other use."""
    paths.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not paths.marker.exists() and any(paths.root.iterdir()):
        raise InputError(f"{paths.root} holds other files. Give --dir a new or empty folder.")
    paths.marker.touch()
    paths.root.chmod(0o700)


def _prepare_to_join(paths: Paths, settings: Settings, given: Path | None) -> None:
    """Check that this machine has workers and reaches the server, and save the credentials."""
    if not programs.planned_workers(settings):
        raise InputError(
            "this machine has no GPU to offer. Check `nvidia-smi`, or offer its cores with --jobs."
        )
    credentials = given or paths.credentials
    if settings.uses_tls and not (given or credentials.is_dir()):
        raise InputError(
            f"{settings.address} is not this machine's loopback, so it needs TLS. Run `enginekiln "
            "executor certify NAME -o DIR` on the server, and give --credentials that folder."
        )
    certificates.require_reachable(settings.address, credentials if settings.uses_tls else None)
    for name in certificates.CLIENT_FILES if given else ():
        atomic.write_bytes(paths.credentials / name, (credentials / name).read_bytes())


def _stop_and_clean(paths: Paths) -> None:
    """Stop every process, and remove the files that only a running executor needs."""
    with suppress(FileNotFoundError):
        paths.in_transition.touch()
    supervision.shut_down(paths)
    with suppress(FileNotFoundError):
        shutil.rmtree(paths.sockets)
    # Half-written files and uploads, and the inputs of actions that were cut off.
    scratch = (f"{folder}.*.{kind}" for folder in ("", "credentials/") for kind in ("part", "live"))
    for pattern in (*scratch, "store/tmp", "worker/cas/staging", "run"):
        for leftover in paths.root.glob(pattern):
            _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return
    # An action may leave folders that cannot be read or written.
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(path)


def _prepare_folder(paths: Paths) -> None:
    for name in ("run", "logs", "redis", "worker"):
        (paths.root / name).mkdir(exist_ok=True)
    paths.in_transition.touch()
    default = tempfile.gettempdir()
    short = default if re.fullmatch(r"[\w/.-]{1,50}", default, re.ASCII) else "/tmp"
    # Create the link first, so that a later stop can always find and remove the folder.
    (paths.run / "sockets").symlink_to(f"{short}/enginekiln-{os.urandom(8).hex()}")
    paths.sockets.mkdir(mode=0o700)
    # Copy the scripts, so that a restarted process does not depend on this install of enginekiln.
    for source in Path(__file__).with_name("daemons").glob("*.py"):
        shutil.copyfile(source, paths.run / source.name)
    (base := paths.run / "enginekiln/base").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(subreaper.__file__, base / "subreaper.py")


def _choose_sandbox(buildbox: dict[str, str], paths: Paths, settings: Settings) -> Sandbox:
    """Return the workers' sandbox. Refuse to go without one, unless the user asked for that."""
    if not settings.sandbox:
        return Sandbox([], "it was started with --no-sandbox. Start it with --sandbox")
    if SANDBOX_RUNNER in buildbox:
        sandbox = find_sandbox(paths)
    else:
        sandbox = Sandbox([], f"the buildbox on PATH lacks {SANDBOX_RUNNER}. Install it")
    if sandbox.obstacle:
        raise InputError(
            f"actions need a sandbox, but {sandbox.obstacle}, or give --no-sandbox to let every "
            "action read and change all of this user's files."
        )
    return sandbox


def _launch(buildbox: dict[str, str] | None, paths: Paths, settings: Settings) -> None:
    """Start each program after those that it depends on, and wait until all of them run."""
    _prepare_folder(paths)
    planned = programs.server_programs(paths, settings) if settings.serves else []
    if buildbox:
        sandbox = _choose_sandbox(buildbox, paths, settings)
        sandbox.install(paths)
        planned += programs.worker_programs(buildbox, paths, settings, bool(sandbox.command))
    if settings.serves:
        _prepare_server(paths, settings)
    supervision.launch(paths, planned)
    for name in (program.name for program in planned):
        if name == "server":
            migrate = (*software.daemon("grid"), "migrate", "apply", paths.database_url)
            supervision.run_once(paths, "migrate the database", *migrate)
        supervision.start(paths, name)
        if name == "postgres":
            _wait_until(paths, name, lambda: status.query(paths, "select to_json(true)"))
        elif name == "gate":
            _wait_until(paths, name, partial(_admits_us, settings.address))
        elif name in _SOCKETS:
            _wait_until(paths, name, partial(_listens, paths.sockets / _SOCKETS[name]))
    for worker in programs.planned_workers(settings) if settings.serves else ():
        _wait_until(paths, f"worker-{worker.name}", partial(_has_joined, paths, worker))
    for program in planned:
        _wait_until(paths, program.name, partial(_is_steady, paths, program.name))


def _prepare_server(paths: Paths, settings: Settings) -> None:
    """Write the server's certificate and configuration, and create its database if need be."""
    if settings.uses_tls:
        certificates.certify_server(paths.tls, settings)
    (paths.run / "grid.yml").write_text(grid_config(paths, settings))
    data = paths.root / "postgres"
    if not data.is_dir():
        with atomic.replacing(data) as scratch:
            options = ("--username=grid", "--auth=trust", "--no-locale", "--encoding=UTF8")
            initdb = (software.program("initdb"), *options, "--no-sync", str(scratch))
            command = (*software.daemon("unprivileged"), *initdb)
            supervision.run_once(paths, "create the database", *command)


def _wait_until(paths: Paths, name: str, ready: Callable[[], bool]) -> None:
    """Wait until `ready` is true. Give up if a program keeps crashing, or if all of them idle."""
    activity, idle = Activity(supervision.supervisor_pid(paths) or 0), 0.0
    last_look = last_note = time.monotonic()
    while not ready():
        failing = supervision.crashing(paths)
        if failing or idle > _IDLE_SECONDS or not supervision.is_running(paths):
            name = min(failing, default=name)
            raise InputError(f"{name} did not start: {supervision.log_tail(paths, name)}")
        time.sleep(0.1)
        if (now := time.monotonic()) - last_look > 0.5:
            idle += 0 if activity.is_busy() else now - last_look
            last_look = now
        if now - last_note > _SECONDS_BETWEEN_NOTES:
            say(f"Still waiting for {name}. See {paths.logs / name}.log")
            last_note = now


def _is_steady(paths: Paths, name: str) -> bool:
    return supervision.states(paths)[name] == "running"


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0


def _admits_us(address: Address) -> bool:
    try:
        certificates.require_reachable(address, None)
    except InputError:
        return False
    return True


def _has_joined(paths: Paths, worker: programs.Worker) -> bool:
    return worker.id(paths) in status.connected_workers(paths)
