"""Starts and stops the executor in one folder."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive
from enginekiln.commands.executor import certificates, programs, status, supervision
from enginekiln.commands.executor.buildbox import find_buildbox
from enginekiln.commands.executor.grid_config import grid_config
from enginekiln.commands.executor.layout import Layout
from enginekiln.commands.executor.settings import Settings
from enginekiln.commands.executor.software import Software, install_software

_START_SECONDS = 90


def start(layout: Layout, settings: Settings, credentials: Path | None = None) -> None:
    _claim(layout)
    with exclusive(layout.run):
        if supervision.is_running(layout):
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


def stop(layout: Layout) -> bool:
    """Whether it was running."""
    if not (layout.run / "sockets").is_symlink():
        return False
    with exclusive(layout.run):
        was_running = supervision.is_running(layout)
        _clear(layout)
    return was_running


def _claim(layout: Layout) -> None:
    """Starting deletes files in the folder, so it must be ours."""
    layout.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    mark = layout.folder / ".run.lock"
    if not mark.exists() and any(layout.folder.iterdir()):
        raise InputError(f"{layout.folder} holds other files. Give --dir a new or empty folder.")
    mark.touch()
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
    supervision.shut_down(layout)
    with suppress(FileNotFoundError):
        shutil.rmtree(layout.sockets)
    # Half-written uploads, and the inputs of actions that were cut off.
    for leftover in (layout.run, layout.store / "tmp", layout.folder / "worker/staging"):
        shutil.rmtree(leftover, ignore_errors=True)


def _launch(
    software: Software, buildbox: dict[str, str] | None, layout: Layout, settings: Settings
) -> None:
    for name in ("run", "logs", "redis", "worker"):
        (layout.folder / name).mkdir(exist_ok=True)
    usual = tempfile.gettempdir()
    short = usual if re.fullmatch(r"[\w/.-]{1,50}", usual, re.ASCII) else "/tmp"
    (layout.run / "sockets").symlink_to(tempfile.mkdtemp(prefix="enginekiln-", dir=short))
    # Copies, so that a restarted process does not depend on the checkout.
    for source in programs.daemon_sources():
        shutil.copyfile(source, layout.run / source.name)
    stores, servers = [], []
    if settings.serves:
        _prepare_server(software, layout, settings)
        stores = programs.store_programs(software, layout)
        servers = [programs.server_program(software, layout, settings)]
    workers = programs.worker_programs(buildbox, layout, settings) if buildbox else []
    supervision.launch(software, layout, stores + servers + workers)

    def bring_up(group: list[programs.Program], name: str, ready: Callable[[], bool]) -> None:
        if group:
            supervision.control(software, layout, "start", *(program.name for program in group))
            _await(layout, name, ready)

    bring_up(stores, "postgres", lambda: status.database_is_ready(software, layout))
    if settings.serves:
        _await(layout, "redis", lambda: _listens(layout.sockets / "redis"))
        migrate = (*programs.daemon(software, "grid"), "migrate", "apply", layout.database)
        software.run("migrate the database", *migrate, folder=layout.folder)
    bring_up(servers, "server", lambda: _listens(layout.sockets / "grid"))
    bring_up(workers[:1], "worker-cache", lambda: _listens(layout.sockets / "cache"))
    supervision.control(software, layout, "start", "all")
    for slot in programs.slots(settings) if settings.serves else ():
        _await(layout, f"worker-{slot.name}", partial(_has_joined, software, layout, slot))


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
            software.run("create the database", *command, folder=layout.folder)


def _await(layout: Layout, name: str, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not ready():
        if (layout.run / f"{name}.failed").exists() or time.monotonic() > deadline:
            raise InputError(f"{name} did not start: {supervision.last_words(layout, name)}")
        time.sleep(0.1)


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0


def _has_joined(software: Software, layout: Layout, slot: programs.Slot) -> bool:
    return programs.worker_id(layout, slot) in status.workers(software, layout)
