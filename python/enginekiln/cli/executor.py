"""The `enginekiln executor` commands."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import warn
from enginekiln.base.size import parse_size
from enginekiln.cli.options import Arguments, Commands, add_command, print_json, report
from enginekiln.executor import certificates, stack, status
from enginekiln.executor.address import Address
from enginekiln.executor.layout import Layout
from enginekiln.executor.settings import NO_GPU, Settings, default_folder
from enginekiln.executor.software import install_software
from enginekiln.gpu.arch import parse_arch


def _layout(arguments: Arguments) -> Layout:
    return Layout((arguments.dir or default_folder()).resolve())


def _jobs(text: str) -> int | None:
    if text != "auto" and not (text.isascii() and text.isdecimal()):
        raise UsageError(f"--jobs takes a count or `auto`, not {text!r}")
    return None if text == "auto" else int(text)


def _gpus(text: str) -> tuple[str, ...] | None:
    if text in ("auto", NO_GPU):
        return None if text == "auto" else ()
    return tuple(str(parse_arch(word)) for word in text.split(","))


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "address": Address.parse,
    "tls": bool,
    "sandbox": bool,
    "names": lambda names: tuple(Address.parse(name).host for name in names),
    "store_bytes": parse_size,
    "worker_cache_bytes": parse_size,
    "jobs": _jobs,
    "gpus": _gpus,
}


def _updated(settings: Settings, arguments: Arguments) -> Settings:
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    return settings._replace(**{k: parse(given[k]) for k, parse in _PARSERS.items() if k in given})


def _start(arguments: Arguments) -> int:
    layout = _layout(arguments)
    settings = _updated(Settings.read(layout.folder) or Settings(), arguments)
    stack.start(layout, settings)
    code = _started(arguments)
    if arguments.json:
        return code
    if settings.serves and settings.uses_tls:
        print("Each client and worker needs `enginekiln executor certify NAME -o DIR`.")
    elif settings.serves:
        usual = settings.address == Settings().address
        flag = "" if usual else f" --remote_executor=grpc://{settings.address}"
        print(f"Build with: bazel build --config=remote{flag} ...")
    return code


def _join(arguments: Arguments) -> int:
    layout = _layout(arguments)
    known = Settings.read(layout.folder) or Settings(serves=False, jobs=0)
    if known.serves:
        raise InputError(f"{layout.folder} holds a server. Give --dir another folder.")
    settings = _updated(known, arguments)._replace(tls=bool(arguments.credentials))
    stack.start(layout, settings, arguments.credentials)
    return _started(arguments)


def _stop(arguments: Arguments) -> None:
    layout = _layout(arguments)
    stopped = stack.stop(layout)
    said = "Stopped." if stopped else f"No executor runs in {layout.folder}."
    report(arguments, {"running": False, "stopped": stopped}, said)


def _started(arguments: Arguments) -> int:
    found: dict[str, Any] = status.describe(_layout(arguments))
    if (sandbox := found.get("sandbox")) and not sandbox["on"]:
        warn(
            "actions run with no sandbox, and can read the executor's keys and data: "
            f"{sandbox['obstacle']}."
        )
    return _show(found, arguments)


def _status(arguments: Arguments) -> int:
    return _show(status.describe(_layout(arguments)), arguments)


def _show(found: dict[str, Any], arguments: Arguments) -> int:
    layout = _layout(arguments)
    if arguments.json:
        print_json(found)
    elif not found["running"]:
        print(f"No executor runs in {layout.folder}. Start it with `enginekiln executor start`.")
    else:
        print(f"Server: {found['address']}")
        print("Processes:", ", ".join(f"{n} {state}" for n, state in found["processes"].items()))
        for name, worker in found["workers"].items():
            print(f"Worker {name}: gpu={worker['gpu']}, {worker['jobs']} at a time")
        if sandbox := found["sandbox"]:
            print(f"Sandbox: {'on' if sandbox['on'] else 'off'}")
        if store := found.get("store"):
            print(f"Store: {store['bytes'] >> 20:,} of {store['limit'] >> 20:,} MiB")
        if refused := found.get("refused"):
            print(f"Last refused upload, at {refused}")
        print(f"Logs: {layout.logs}")
    return 0 if found["healthy"] else 1


def _certify(arguments: Arguments) -> None:
    layout = _layout(arguments)
    settings = Settings.read(layout.folder)
    if not (settings and settings.serves and settings.uses_tls):
        raise InputError(
            f"{layout.folder} holds no server that uses TLS. "
            "Run `enginekiln executor start --listen 0.0.0.0` first."
        )
    server = settings.address._replace(host=certificates.server_names(settings)[0])
    out = arguments.out
    certificates.certify_client(install_software(), layout.tls, server, arguments.name, out)
    report(
        arguments,
        {"credentials": out, "server": str(server)},
        f"For Bazel, copy {out} into the workspace as {certificates.WORKSPACE_FOLDER}",
        f"For a worker: enginekiln executor join {server} --credentials {out}",
    )


def _add_worker_options(command: argparse.ArgumentParser, jobs: str) -> None:
    command.add_argument("--jobs", metavar="N", help=f"CPU actions at a time, or auto ({jobs})")
    command.add_argument(
        "--gpus", metavar="LIST", help="auto (the default), none, or architectures in PCI order"
    )
    command.add_argument(
        "--worker-cache",
        dest="worker_cache_bytes",
        metavar="SIZE",
        help="for inputs (default: 30G)",
    )
    command.add_argument(
        "--sandbox",
        action=argparse.BooleanOptionalAction,
        help="confine actions where the machine allows it (the default)",
    )


def register(commands: Commands) -> None:
    text = "run a remote executor and cache for Bazel"
    group = commands.add_parser("executor", help=text, description=text)
    actions = group.add_subparsers(required=True, metavar="ACTION")

    def add(
        name: str, run: Callable[[Arguments], int | None], text: str
    ) -> argparse.ArgumentParser:
        command = add_command(actions, name, run, text)
        command.add_argument(
            "--dir",
            type=Path,
            help="its data and logs (default: $XDG_STATE_HOME/enginekiln/executor)",
        )
        return command

    command = add("start", _start, "start the server and its workers; options are remembered")
    command.add_argument(
        "--listen", dest="address", metavar="ADDRESS", help=f"default: {Settings().address}"
    )
    command.add_argument(
        "--tls",
        action=argparse.BooleanOptionalAction,
        help="on loopback; elsewhere it is always on",
    )
    command.add_argument(
        "--name", dest="names", action="append", metavar="HOST", help="what clients call the server"
    )
    command.add_argument(
        "--store", dest="store_bytes", metavar="SIZE", help="for results (default: 50G)"
    )
    _add_worker_options(command, "the default")

    command = add("join", _join, "offer this machine's GPUs to a server")
    command.add_argument("address", help="the server's")
    command.add_argument("--credentials", type=Path, metavar="DIR", help="from `certify`")
    _add_worker_options(command, "default: 0")

    command = add("certify", _certify, "issue credentials for one client or worker")
    command.add_argument("name", help="the client's or the worker's")
    command.add_argument(
        "-o", "--out", type=Path, required=True, metavar="DIR", help="the folder to write into"
    )

    add("status", _status, "show the processes, the workers and the store")
    add("stop", _stop, "stop every process, and keep the data")
