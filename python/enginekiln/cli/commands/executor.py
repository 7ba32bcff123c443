"""`enginekiln executor`: start, join, examine and stop a remote executor for Bazel."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from enginekiln.base.reporting import warn
from enginekiln.base.size import format_size
from enginekiln.cli import output
from enginekiln.executor import certificates, lifecycle, status
from enginekiln.executor.paths import Paths
from enginekiln.executor.settings import Settings


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def add(run: Callable[[Namespace], int | None], name: str, summary: str) -> ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        text = "the executor's data and logs (default: $XDG_STATE_HOME/enginekiln/executor)"
        action.add_argument("--dir", type=Path, help=text)
        output.set_runner(action, run)
        return action

    action = add(start, "start", "start the server and its workers; options are remembered")
    text = f"default: {Settings().address}"
    action.add_argument("--listen", dest="address", metavar="ADDRESS", help=text)
    text = "use TLS on loopback too, to admit other users; elsewhere it is always on"
    action.add_argument("--tls", action=BooleanOptionalAction, help=text)
    text = "a host name by which clients reach the server"
    action.add_argument("--name", dest="names", action="append", metavar="HOST", help=text)
    text = "the disk space for results (default: 50G)"
    action.add_argument("--store", dest="store_bytes", metavar="SIZE", help=text)
    _add_worker_options(action, default_jobs="auto")

    action = add(join, "join", "offer this machine's GPUs to a server")
    action.add_argument("address", help="the server's address")
    text = "the folder that `certify` wrote"
    action.add_argument("--credentials", type=Path, metavar="DIR", help=text)
    _add_worker_options(action, default_jobs="0")

    action = add(certify, "certify", "issue credentials for one client or worker")
    action.add_argument("name", help="a name for the client or the worker")
    text = "the folder to write into"
    action.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help=text)

    add(show_status, "status", "show the processes, the workers and the store")
    add(stop, "stop", "stop every process, and keep the data")


def _add_worker_options(parser: ArgumentParser, default_jobs: str) -> None:
    text = f"how many CPU actions run at a time, or auto (default: {default_jobs})"
    parser.add_argument("--jobs", metavar="N", help=text)
    text = "auto (the default), none, or architectures in PCI order"
    parser.add_argument("--gpus", metavar="LIST", help=text)
    text = "the disk space for the actions' inputs (default: 30G)"
    parser.add_argument("--worker-cache", dest="worker_cache_bytes", metavar="SIZE", help=text)
    text = "run actions in a sandbox, and refuse to start without one (the default)"
    parser.add_argument("--sandbox", action=BooleanOptionalAction, help=text)


def start(arguments: Namespace) -> int:
    paths = Paths(arguments.dir)
    settings = (Settings.read(paths.root) or Settings()).updated(vars(arguments))
    lifecycle.start(paths, settings)
    hints = []
    if settings.serves and settings.uses_tls:
        hints = ["Each client and worker needs `enginekiln executor certify NAME -o DIR`."]
    elif settings.serves:
        is_default = settings.address == Settings().address
        flag = "" if is_default else f" --remote_executor=grpc://{settings.address}"
        hints = [f"Build with: bazel build --config=remote{flag} ..."]
    return show_status(arguments, *hints, has_just_started=True)


def join(arguments: Namespace) -> int:
    lifecycle.join(Paths(arguments.dir), vars(arguments), arguments.credentials)
    return show_status(arguments, has_just_started=True)


def certify(arguments: Namespace) -> None:
    out = arguments.out
    server = certificates.certify_client(Paths(arguments.dir), arguments.name, out)
    for_bazel = f"For Bazel, copy {out} into the workspace as {certificates.WORKSPACE_FOLDER}"
    for_worker = f"For a worker: enginekiln executor join {server} --credentials {out}"
    output.report(arguments, {"credentials": out, "server": str(server)}, for_bazel, for_worker)


def stop(arguments: Namespace) -> None:
    stopped = lifecycle.stop(paths := Paths(arguments.dir))
    text = "Stopped." if stopped else f"No executor runs in {paths.root}."
    output.report(arguments, {"running": False, "stopped": stopped}, text)


def show_status(arguments: Namespace, *hints: str, has_just_started: bool = False) -> int:
    found = status.describe(paths := Paths(arguments.dir))
    if has_just_started and (sandbox := found.get("sandbox")) and not sandbox["on"]:
        danger = "actions run with no sandbox, and can read the executor's keys and data"
        warn(f"{danger}: {sandbox['obstacle']}.")
    output.report(arguments, found, *_status_lines(paths, found), *hints)
    return int(not found["healthy"])


def _status_lines(paths: Paths, found: dict[str, Any]) -> Iterator[str]:
    if not found["running"]:
        yield f"No executor runs in {paths.root}. Start it with `enginekiln executor start`."
        return
    yield f"Server: {found['address']}"
    yield f"Processes: {', '.join(f'{name} {state}' for name, state in found['processes'].items())}"
    for name, worker in found["workers"].items():
        yield f"Worker {name}: gpu={worker['gpu']}, {worker['jobs']} at a time"
    if sandbox := found["sandbox"]:
        yield f"Sandbox: {'on' if sandbox['on'] else 'off'}"
    if store := found.get("store"):
        yield f"Store: {format_size(store['bytes'])} of {format_size(store['limit'])}"
    if refused := found.get("refused"):
        yield f"Last refused upload, at {refused}"
    yield f"Logs: {paths.logs}"
