"""`enginekiln import`: turn a Dockerfile, diff, script or overlay folder into patches."""

import posixpath
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import UsageError
from enginekiln.base.size import parse_size
from enginekiln.cli.options import add_patches, add_spec, chosen_spec, spec_for
from enginekiln.cli.output import report, set_runner
from enginekiln.importer.dockerfiles.recipe import is_dockerfile
from enginekiln.importer.dockerfiles.steps.state import Settings
from enginekiln.importer.dockerfiles.workflow import Destination, import_dockerfile
from enginekiln.importer.repeats import import_once
from enginekiln.importer.scripts import running, sandbox
from enginekiln.importer.sources import opened
from enginekiln.importer.workflow import import_patch
from enginekiln.lanes.lane import LANES, workspace_root
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON

_FOR_DOCKERFILES = ("build_arg", "target", "context", "site", "skip")


def _assignments(option: str, texts: list[str]) -> dict[str, str]:
    if malformed := [text for text in texts if text.find("=") < 1]:
        raise UsageError(f"write {option} {malformed[0]} as NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _import(arguments: Namespace) -> None:
    variables = _assignments("--env", arguments.env)
    if arguments.timeout < 1:
        raise UsageError("--timeout takes a number of seconds above 0")
    options = running.Options(
        arguments.rest,
        variables,
        sandbox.Limits(arguments.timeout, parse_size(arguments.memory)),
        not arguments.no_sandbox,
    )
    # Reading a lane would finish an interrupted import of a Dockerfile, and not tell.
    finished = transaction.settle((workspace_root() or Path()) / LANES)
    spec = chosen_spec(arguments, any_lock=True)
    own = spec.patches if spec.lane and spec.lane.root == workspace_root() else None
    if not (folder := arguments.patches or own):
        raise UsageError("give --patches the folder of the series to add to")
    # A companion's release changes with its lane.
    lanes_own = [spec.lane.patches] if spec.lane and folder == own else []
    if is_dockerfile(Path(arguments.source)):
        _import_dockerfile(arguments, options, folder, lanes_own, spec, finished)
        return
    if given := [name for name in _FOR_DOCKERFILES if vars(arguments)[name]]:
        raise UsageError(f"--{given[0].replace('_', '-')} is for a Dockerfile. Name one.")
    with opened(arguments.source) as source, transaction.changing(folder, *lanes_own) as resumed:
        if spec.lane:  # It may have moved during the wait.
            spec = chosen_spec(arguments, any_lock=True)
        force = arguments.force
        with open_release(spec.release) as release:
            patch = import_once(
                source,
                folder,
                resumed,
                lambda to: import_patch(release, spec.target, source, to, options, force),
            )
    report(arguments, {"path": patch}, patch)


def _import_dockerfile(
    arguments: Namespace,
    options: running.Options,
    folder: Path,
    lanes_own: list[Path],
    spec: Spec,
    finished: bool,
) -> None:
    if options.arguments or not options.confined:
        raise UsageError("a Dockerfile takes no `--`, and its fixed paths need the sandbox")
    if arguments.site and not re.fullmatch(r"(/[^/]+)+/?", arguments.site):
        raise UsageError("give --site a folder of the image, such as /app")
    settings = Settings(
        _assignments("--build-arg", arguments.build_arg),
        options.variables,
        arguments.target,
        arguments.context,
        arguments.site and posixpath.normpath(arguments.site),
        arguments.skip,
        options.limits,
        arguments.force,
    )
    locks = [spec.lane.root / LANES] if spec.lane and lanes_own and spec.is_whole_lane else []
    with transaction.changing(*locks, folder, *lanes_own) as resumed:
        if spec.lane:  # It may have moved during the wait.
            spec = chosen_spec(arguments, any_lock=True)
        resolver = partial(spec_for, arguments) if locks else None
        named = [arguments.spec, *(f"--index={url}" for url in arguments.index)]
        named += [f"--{k}={v}" for k in ("binaries", "cpu") if (v := vars(arguments)[k])]
        named += [f"--python={arguments.python}"] * (arguments.python != DEFAULT_PYTHON)
        to = Destination(spec, named, folder, resolver, resumed or finished)
        done = import_dockerfile(Path(arguments.source), to, settings)
    fields = {
        "path": folder,
        "patches": done.patches,
        "locks": done.locks,
        "command": done.command,
        "instructions": [entry.fields() for entry in done.entries],
    }
    last = [f"To lock its packages, run: {done.command}"] if done.command else []
    report(arguments, fields, *(done.entries or done.patches), *last)


def configure(command: ArgumentParser) -> None:
    command.epilog = (
        "A script's arguments follow `--`. In them and in --env, {package} stands for "
        "the engine's folder, and {site} for site-packages."
    )
    add_spec(command)
    text = "a Dockerfile, diff, script or folder, or the URL of a pull request, commit or diff"
    command.add_argument("source", help=text)
    add_patches(command)
    command.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the script, or one that a Dockerfile's base image sets",
    )
    command.add_argument(
        "--timeout",
        type=int,
        default=sandbox.Limits().seconds,
        metavar="SECONDS",
        help="for the script, or for each RUN (default: %(default)s)",
    )
    command.add_argument(
        "--memory",
        default="4G",
        metavar="SIZE",
        help="for each of its processes (default: %(default)s)",
    )
    command.add_argument("--no-sandbox", action="store_true", help="run the script unconfined")
    command.add_argument(
        "--force",
        action="store_true",
        help="take an overlay of another release, or a script or a step in doubt",
    )
    text = "for a Dockerfile: the value of an ARG"
    command.add_argument(
        "--build-arg", action="append", default=[], metavar="NAME=VALUE", help=text
    )
    text = "for a Dockerfile: the stage to import (default: the last)"
    command.add_argument("--target", metavar="STAGE", help=text)
    text = "for a Dockerfile: its context (default: the nearest folder that has what it copies)"
    command.add_argument("--context", type=Path, metavar="DIR", help=text)
    text = "for a Dockerfile: the folder of its image that holds the engine's package"
    command.add_argument("--site", metavar="PATH", help=text)
    text = "for a Dockerfile: leave out the RUN, COPY or ADD that starts there"
    command.add_argument("--skip", action="append", default=[], type=int, metavar="LINE", help=text)

    set_runner(command, _import)
