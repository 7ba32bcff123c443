"""Starts and stops the executor in one folder."""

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

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive
from enginekiln.base.reporting import say
from enginekiln.executor import certificates, programs, status, supervision
from enginekiln.executor.activity import Activity
from enginekiln.executor.buildbox import SANDBOX_RUNNER, find_buildbox
from enginekiln.executor.grid_config import grid_config
from enginekiln.executor.layout import Layout
from enginekiln.executor.sandbox import Sandbox, find_sandbox
from enginekiln.executor.settings import Settings
from enginekiln.executor.software import Software, install_software

_IDLE_SECONDS = 90  # Time in which some process is busy does not count.
_SECONDS_BETWEEN_NOTES = 60
_TRIES = 3  # On a slow machine, one program may give up waiting for another.


def start(layout: Layout, settings: Settings, credentials: Path | None = None) -> None:
    _claim(layout)
    with exclusive(layout.run):
        if supervision.is_running(layout) and not layout.unsettled.exists():
            if settings == Settings.read(layout.folder) and not credentials:
                return
            raise InputError(
                f"the executor in {layout.folder} runs with other settings. "
                "Run `enginekiln executor stop` first, or give --dir another folder."
            )
        _clear(layout)
        if settings.serves:
            settings.address.require_free()
        else:
            _check_membership(layout, settings, credentials)
        software = install_software()
        buildbox = find_buildbox() if programs.slots(settings) else None
        try:
            _launch(software, buildbox, layout, settings)
        except BaseException:
            _clear(layout)
            raise
        settings.write(layout.folder)
        layout.unsettled.unlink()


def join(layout: Layout, options: Mapping[str, object], credentials: Path | None) -> None:
    """Start workers for a server on another machine."""
    saved = Settings.read(layout.folder) or Settings(serves=False, jobs=0)
    if saved.serves:
        raise InputError(f"{layout.folder} holds a server. Give --dir another folder.")
    start(layout, saved.updated(options)._replace(tls=bool(credentials)), credentials)


def stop(layout: Layout) -> bool:
    """Whether it was running."""
    if not layout.mark.exists():
        return False
    with exclusive(layout.run):
        was_running = supervision.is_running(layout)
        _clear(layout)
    return was_running


def _claim(layout: Layout) -> None:
    """Starting deletes files in the folder, so it must be ours."""
    layout.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not layout.mark.exists() and any(layout.folder.iterdir()):
        raise InputError(f"{layout.folder} holds other files. Give --dir a new or empty folder.")
    layout.mark.touch()
    layout.folder.chmod(0o700)


def _check_membership(layout: Layout, settings: Settings, given: Path | None) -> None:
    if not programs.slots(settings):
        raise InputError(
            "this machine has no GPU to offer. Check `nvidia-smi`, or offer its cores with --jobs."
        )
    credentials = given or layout.credentials
    if settings.uses_tls and not (given or credentials.is_dir()):
        raise InputError(
            f"{settings.address} is not this machine's loopback, so it needs TLS. Run `enginekiln "
            "executor certify NAME -o DIR` on the server, and give --credentials that folder."
        )
    certificates.require_reachable(settings.address, credentials if settings.uses_tls else None)
    for name in certificates.CLIENT_FILES if given else ():
        atomic.write_bytes(layout.credentials / name, (credentials / name).read_bytes())


def _clear(layout: Layout) -> None:
    with suppress(FileNotFoundError):
        layout.unsettled.touch()
    supervision.shut_down(layout)
    with suppress(FileNotFoundError):
        shutil.rmtree(layout.sockets)
    # Half-written files and uploads, and the inputs of actions that were cut off.
    scratch = (f"{folder}.*.{kind}" for folder in ("", "credentials/") for kind in ("part", "live"))
    for pattern in (*scratch, "store/tmp", "worker/cas/staging", "run"):
        for leftover in layout.folder.glob(pattern):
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


def _prepare_folder(layout: Layout) -> None:
    for name in ("run", "logs", "redis", "worker"):
        (layout.folder / name).mkdir(exist_ok=True)
    layout.unsettled.touch()
    usual = tempfile.gettempdir()
    short = usual if re.fullmatch(r"[\w/.-]{1,50}", usual, re.ASCII) else "/tmp"
    # The link comes first, so that the folder is never there without it.
    (layout.run / "sockets").symlink_to(f"{short}/enginekiln-{os.urandom(8).hex()}")
    layout.sockets.mkdir(mode=0o700)
    # Copies, so that a restarted process does not depend on the checkout.
    for source in programs.daemon_sources():
        shutil.copyfile(source, layout.run / source.name)


def _choose_sandbox(buildbox: dict[str, str], layout: Layout, settings: Settings) -> Sandbox:
    if not settings.sandbox:
        return Sandbox([], "it was started with --no-sandbox. Start it with --sandbox")
    if SANDBOX_RUNNER not in buildbox:
        return Sandbox([], f"the buildbox on PATH lacks {SANDBOX_RUNNER}. Install it")
    return find_sandbox(layout)


def _launch(
    software: Software, buildbox: dict[str, str] | None, layout: Layout, settings: Settings
) -> None:
    _prepare_folder(layout)
    stores, servers, workers = [], [], []
    if settings.serves:
        _prepare_server(software, layout, settings)
        stores = programs.store_programs(software, layout)
        servers = [programs.server_program(software, layout, settings)]
    if buildbox:
        sandbox = _choose_sandbox(buildbox, layout, settings)
        sandbox.install(software, layout)
        workers = programs.worker_programs(buildbox, layout, settings, bool(sandbox.command))
    supervision.launch(software, layout, stores + servers + workers)

    def bring_up(group: list[programs.Program], name: str, ready: Callable[[], bool]) -> None:
        if group:
            supervision.start(layout, group)
            _await(layout, name, ready)

    bring_up(stores, "postgres", lambda: status.database_is_ready(software, layout))
    if settings.serves:
        _await(layout, "redis", lambda: _listens(layout.sockets / "redis"))
        migrate = (*programs.daemon(software, "grid"), "migrate", "apply", layout.database)
        supervision.run_once(software, layout, "migrate the database", *migrate)
    bring_up(servers, "server", lambda: _listens(layout.sockets / "grid"))
    bring_up(workers[:1], "worker-cache", lambda: _listens(layout.sockets / "cache"))
    supervision.start(layout, workers[1:])
    for slot in programs.slots(settings) if settings.serves else ():
        _await(layout, f"worker-{slot.name}", partial(_has_joined, software, layout, slot))
    for program in stores + servers + workers:
        _await(layout, program.name, partial(_is_steady, layout, program.name))


def _prepare_server(software: Software, layout: Layout, settings: Settings) -> None:
    if settings.uses_tls:
        certificates.certify_server(software, layout.tls, settings)
    (layout.run / "grid.yml").write_text(grid_config(layout, settings))
    data = layout.folder / "postgres"
    if not data.is_dir():
        with atomic.replacing(data) as scratch:
            options = ("--username=grid", "--auth=trust", "--no-locale", "--encoding=UTF8")
            initdb = (software.program("initdb"), *options, "--no-sync", str(scratch))
            command = (*programs.daemon(software, "unprivileged"), *initdb)
            supervision.run_once(software, layout, "create the database", *command)


def _await(layout: Layout, name: str, ready: Callable[[], bool]) -> None:
    activity, idle = Activity(supervision.process_number(layout) or 0), 0.0
    looked = noted = time.monotonic()
    while not ready():
        failing = [other for other, count in supervision.endings(layout).items() if count >= _TRIES]
        if failing or idle > _IDLE_SECONDS or not supervision.is_running(layout):
            name = min(failing, default=name)
            raise InputError(f"{name} did not start: {supervision.last_words(layout, name)}")
        time.sleep(0.1)
        if (now := time.monotonic()) - looked > 0.5:
            idle += 0 if activity.is_busy() else now - looked
            looked = now
        if now - noted > _SECONDS_BETWEEN_NOTES:
            say(f"Still waiting for {name}. See {layout.logs / name}.log")
            noted = now


def _is_steady(layout: Layout, name: str) -> bool:
    return supervision.states(layout)[name] == "running"


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0


def _has_joined(software: Software, layout: Layout, slot: programs.Slot) -> bool:
    return programs.worker_id(layout, slot) in status.workers(software, layout)
