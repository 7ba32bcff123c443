"""The commands that bring patches in, and keep them fitting."""

import posixpath
import re
from functools import partial
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import say, warn
from enginekiln.base.size import parse_size
from enginekiln.cli.options import (
    Arguments,
    Commands,
    add_bases,
    add_command,
    add_lane,
    add_patches,
    add_spec,
    add_without,
    all_chosen_series,
    chosen_indexes,
    chosen_spec,
    report,
    spec_for,
)
from enginekiln.importer.dockerfiles.recipe import is_dockerfile
from enginekiln.importer.dockerfiles.steps.state import Settings
from enginekiln.importer.dockerfiles.workflow import Destination, import_dockerfile
from enginekiln.importer.repeats import import_once
from enginekiln.importer.scripts import running, sandbox
from enginekiln.importer.sources import opened
from enginekiln.importer.workflow import import_patch
from enginekiln.lanes.lane import LANES, Lane, workspace_root
from enginekiln.lanes.releases import open_release
from enginekiln.lanes.specs import Spec, resolve
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.patches.series import read_series_if_any
from enginekiln.pipeline.checking import Verdict, check_series, survey
from enginekiln.workspace import upgrading
from enginekiln.workspace.editing import export_part, open_part
from enginekiln.workspace.parts import changing, part_of

_FOR_DOCKERFILES = ("build_arg", "target", "context", "site", "skip")
_LANE_HELP = "a lane, or a companion's series in it, such as vllm/flashinfer"


def _assignments(option: str, texts: list[str]) -> dict[str, str]:
    if malformed := [text for text in texts if text.find("=") < 1]:
        raise UsageError(f"write {option} {malformed[0]} as NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _import(arguments: Arguments) -> None:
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
    arguments: Arguments,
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


def _check(arguments: Arguments) -> int:
    spec = chosen_spec(arguments, any_lock=True)
    if not (folder := arguments.patches or spec.patches):
        raise UsageError("give --patches the series to check, such as patches/vllm")
    verdicts = [v for series in all_chosen_series(spec, arguments) for v in check_series(*series)]
    fields = {"release": str(spec.release), "patches": [v.fields() for v in verdicts]}
    report(arguments, fields, "\n".join(map(str, verdicts)) or f"{folder} has no patches.")
    return int(any(verdict.status != "applies" for verdict in verdicts))


def _edit(arguments: Arguments) -> None:
    name, _, companion = arguments.lane.partition("/")
    with changing(name) as lane:
        part = part_of(lane, companion)
        open_part(part)
    say(f"Commit one patch at a time there, then run `enginekiln export {part.name}`.")
    report(arguments, {"path": part.tree.folder}, part.tree.folder)


def _export(arguments: Arguments) -> None:
    name, _, companion = arguments.lane.partition("/")
    with changing(name) as lane:
        if pending := upgrading.pending_upgrade(lane):
            _report(arguments, pending.lane, upgrading.finish(lane, pending, arguments.force))
            return
        writes = export_part(part_of(lane, companion), arguments.force)
    lines = (f"{'removed' if data is None else 'wrote'} {path}" for path, data in writes.items())
    written = [path for path, data in writes.items() if data is not None]
    fields = {"written": written, "removed": [path for path in writes if path not in written]}
    report(arguments, fields, "\n".join(lines) or "The series is as the work tree has it.")


def _upgrade(arguments: Arguments) -> None:
    with changing(arguments.lane) as lane:
        is_version = re.fullmatch(r"v?\d[\w.+!]*", arguments.version)
        spec = (
            f"{lane.release.wheel.name}=={arguments.version}" if is_version else arguments.version
        )
        indexes = chosen_indexes(arguments) or lane.indexes
        resolver = partial(resolve, spec, binaries=arguments.binaries, indexes=indexes)
        if pending := upgrading.begin(lane, resolver):
            _report(arguments, pending.lane, upgrading.finish(lane, pending))
        else:
            fields = {"release": str(lane.release), "patches": [], "extensions": []}
            report(arguments, fields, f"{lane.name} is at {lane.release} already.")


def _report(arguments: Arguments, lane: Lane, verdicts: list[Verdict]) -> None:
    try:
        extensions = survey(Spec(lane.release, lane.target), read_series_if_any(lane.patches))
    except InputError as error:
        extensions = []
        warn(f"a build that compiles will stop: {error}")
    fields = {
        "release": str(lane.release),
        "patches": [verdict.fields() for verdict in verdicts],
        "extensions": [extension._asdict() for extension in extensions],
    }
    report(arguments, fields, *verdicts, f"{lane.name} is now at {lane.release}.", *extensions)


def register(commands: Commands) -> None:
    text = "turn a Dockerfile, a diff, a script or an overlay folder into a series' next patches"
    command = add_command(commands, "import", _import, text)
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

    command = add_command(commands, "check", _check, "report how each patch fits a release")
    add_spec(command)
    add_patches(command)
    add_without(command)

    command = add_command(commands, "edit", _edit, "open a series as a git work tree")
    add_lane(command, _LANE_HELP)

    command = add_command(commands, "export", _export, "write a work tree back as the series")
    add_lane(command, _LANE_HELP)
    command.add_argument("--force", action="store_true", help="even if the series has changed")

    text = "move a lane, its lock and its patches to another release"
    command = add_command(commands, "upgrade", _upgrade, text)
    add_lane(command, "a lane of this workspace")
    command.add_argument("version", help="such as 0.31.0, or any other base")
    add_bases(command)
