"""The commands for a new repository, the cache and the shell."""

import re
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.errors import UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.cli.options import Arguments, Commands, add_command, add_spec, chosen_spec, report
from enginekiln.engines import ENGINES
from enginekiln.fetch.urls import redact
from enginekiln.pipeline import caching
from enginekiln.workspace.init.own_source import own_source
from enginekiln.workspace.init.repository import write_repository


def _init(arguments: Arguments) -> None:
    source = arguments.enginekiln
    if source and not re.fullmatch(r"git\+[a-z]+://[^\s;#]+@[0-9a-f]{40}", source):
        raise UsageError("write --enginekiln as git+URL@COMMIT, with the whole commit")
    if source and re.match(r"git\+https?:", source):
        source = redact(source)
    spec = chosen_spec(arguments)
    lane = write_repository(arguments.folder, spec, source or own_source())
    fields = {"path": arguments.folder, "lane": lane.name, "release": str(lane.release)}
    text = f"{arguments.folder} has the lane {lane.name}, at {lane.release}. In that folder, run:"
    cpu = "" if spec.target.cpu == host.cpu() else f" --cpu {spec.target.cpu}"
    report(arguments, fields, text, f"  enginekiln build {lane.name} --arch sm120{cpu} -o dist")


def _table(sizes: dict[str, int]) -> list[str]:
    rows = sizes | {"total": sum(sizes.values())}
    return [f"  {part:<10} {size / 1e6:>10,.1f} MB" for part, size in rows.items()]


def _cache(arguments: Arguments) -> None:
    folder, sizes = cache_folder(), caching.sizes()
    fields = {"path": folder, "bytes": sum(sizes.values()), "parts": sizes}
    report(arguments, fields, folder, *_table(sizes))


def _prune(arguments: Arguments) -> None:
    freed = caching.prune(arguments.all, arguments.dry_run)
    fields = {"bytes": sum(freed.values()), "parts": freed, "dry_run": arguments.dry_run}
    report(arguments, fields, "Would remove:" if arguments.dry_run else "Removed:", *_table(freed))


def _completion(arguments: Arguments) -> None:
    from argcomplete.shell_integration import shellcode  # noqa: PLC0415 - for this command alone

    print(shellcode(["enginekiln"], shell=arguments.shell))


def register(commands: Commands) -> None:
    text = "write a repository of your own: a lane, its series, Bazel's files and a CI workflow"
    command = add_command(commands, "init", _init, text)
    command.add_argument("folder", type=Path, help="its name is the lane's too")
    add_spec(command, default=next(iter(ENGINES)))
    command.add_argument(
        "--enginekiln",
        metavar="PIN",
        help="git+URL@COMMIT, for Bazel and CI (default: where this one was installed from)",
    )

    command = add_command(commands, "cache", _cache, "show where the cache is, and its size")
    text = "remove the downloads, derived files and tools that no lane here needs"
    command = add_command(command.add_subparsers(metavar="ACTION"), "prune", _prune, text)
    command.set_defaults(alone=True)
    command.add_argument("--all", action="store_true", help="all but the tools that are running")
    command.add_argument("--dry-run", action="store_true", help="only say how much")

    text = "print the code that completes commands in a shell"
    command = add_command(commands, "completion", _completion, text, reports=False)
    command.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell")
