"""The arguments that several commands share, and the output of their --json."""

import argparse
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from enginekiln.base import host
from enginekiln.base.document import FORMAT
from enginekiln.base.errors import InputError, UsageError
from enginekiln.fetch import urls
from enginekiln.fetch.pip_client import as_url
from enginekiln.gpu.arch import ARCHITECTURES
from enginekiln.lanes.lane import Lane, lane_files
from enginekiln.lanes.platforms import PLATFORMS
from enginekiln.lanes.specs import Spec, resolve
from enginekiln.lanes.target import DEFAULT_PYTHON, Target
from enginekiln.patches.series import Patch, companion_folders, read_series, read_series_if_any
from enginekiln.pipeline.selection import Series, with_companions, without

Arguments = argparse.Namespace
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

SPEC_HELP = (
    "a lane, a package in it (vllm/flashinfer), a release (vllm==0.28.0), a wheel's path or URL, "
    "git+URL@COMMIT, a folder, env:PATH, or oci:IMAGE"
)


def add_command(
    commands: Commands,
    name: str,
    run: Callable[[Arguments], int | None],
    text: str,
    reports: bool = True,
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=text, description=text)
    command.set_defaults(run=run)
    if reports:
        # With a default, an action's parser would undo the flag of the command above it.
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
    return command


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps({"format": FORMAT, **fields}, indent=2, default=os.fspath))


def report(arguments: Arguments, fields: Mapping[str, object], *lines: object) -> None:
    """A command's result: the fields for --json, and otherwise the lines."""
    if arguments.json:
        print_json(fields)
    else:
        print(*lines, sep="\n")


def completing(action: argparse.Action, choices: Callable[[], Iterable[object]]) -> None:
    """Offer these in a shell, where other values are valid too."""
    vars(action)["completer"] = lambda **_: list(map(str, choices()))


def add_arch(command: argparse.ArgumentParser, text: str, required: bool = False) -> None:
    text += f": {' '.join(map(str, ARCHITECTURES))}; sm_120, 120 and 12.0 also work"
    completing(command.add_argument("--arch", required=required, help=text), lambda: ARCHITECTURES)


def add_lane(command: argparse.ArgumentParser, text: str, name: str = "lane") -> None:
    completing(command.add_argument(name, help=text), lane_files)


def add_patches(command: argparse.ArgumentParser) -> None:
    text = "the folder of the series (default: the lane's)"
    command.add_argument("--patches", type=Path, metavar="DIR", help=text)


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise argparse.ArgumentTypeError(f"write {text!r} like {DEFAULT_PYTHON}")
    return text


def add_spec(command: argparse.ArgumentParser, default: str | None = None) -> None:
    text = SPEC_HELP
    if default:
        spec = command.add_argument(
            "spec", nargs="?", default=default, help=f"{text} (default: {default})"
        )
    else:
        spec = command.add_argument("spec", help=text)
    completing(spec, lane_files)
    add_target(command)


def add_bases(command: argparse.ArgumentParser) -> None:
    text = "for a source tree: the release or wheel whose binaries it takes"
    command.add_argument("--binaries", metavar="SPEC", help=text)
    text = "a package index to search before pip's; give it once for each"
    command.add_argument("--index", action="append", default=[], metavar="URL", help=text)


def add_without(command: argparse.ArgumentParser) -> None:
    text = "leave this patch out; give it once for each"
    command.add_argument("--without", action="append", default=[], metavar="PATCH", help=text)


def add_target(command: argparse.ArgumentParser) -> None:
    add_bases(command)
    command.add_argument(
        "--python",
        type=_python_version,
        default=DEFAULT_PYTHON,
        help="the CPython version to pick a release's wheel for (default: %(default)s)",
    )
    command.add_argument(
        "--cpu",
        choices=list(PLATFORMS),
        help="the CPU of the machines that serve (default: a wheel's own, or this machine's)",
    )


def chosen_target(arguments: Arguments) -> Target:
    usual = host.cpu() if host.cpu() in PLATFORMS else host.DEFAULT_CPU
    return Target(arguments.cpu or usual, arguments.python)


def chosen_indexes(arguments: Arguments) -> list[str]:
    return [as_url(urls.set_login_aside(url)) for url in arguments.index]


def spec_for(arguments: Arguments, target: Target) -> Spec:
    return resolve(arguments.spec, target, arguments.binaries, chosen_indexes(arguments))


def chosen_spec(arguments: Arguments, any_lock: bool = False) -> Spec:
    """With `any_lock`, a lane that has no lock for the CPU gives its first."""
    target = chosen_target(arguments)
    spec = spec_for(arguments, target)
    cpu, own = target.cpu, spec.target.cpu
    if own != cpu and spec.lane and not any_lock:
        raise InputError(
            f"the lane {spec.lane.name} has no lock for {cpu}. Add one with "
            f"`{spec.lane.pin_command(cpu)}`, or give --cpu {own}."
        )
    if own != cpu and not spec.lane and arguments.cpu:
        raise UsageError(
            f"{spec.release.wheel.file} is for {own}. Name a wheel for {cpu}, or leave --cpu out."
        )
    return spec


def chosen_series(spec: Spec, folder: Path | None) -> list[Patch]:
    """That of --patches, or else the lane's."""
    if folder:
        patches = read_series(folder)
        if not (patches or (folder / "series").exists() or companion_folders(folder)):
            raise InputError(
                f"{folder} has no series, *.patch or *.diff file. "
                "Turn a script or an overlay folder into a patch with `enginekiln import`."
            )
        return patches
    patches = read_series_if_any(spec.patches) if spec.patches else []
    if spec.lane and Lane.read(spec.lane.path) != spec.lane:
        raise InputError(f"the lane {spec.lane.name} changed while it was read. Run this again.")
    return patches


def all_chosen_series(spec: Spec, arguments: Arguments) -> list[Series]:
    patches, folder = chosen_series(spec, arguments.patches), arguments.patches or spec.patches
    return without(with_companions(spec, patches, folder), vars(arguments).get("without", []))
