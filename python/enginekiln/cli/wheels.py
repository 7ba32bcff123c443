"""The commands that build and examine wheels."""

import re
from contextlib import suppress
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.cli.options import (
    ARCH_HELP,
    Arguments,
    Commands,
    add_command,
    add_spec,
    chosen_series,
    chosen_spec,
    print_json,
)
from enginekiln.commands.build import build_wheel
from enginekiln.commands.bundling import build_bundle
from enginekiln.commands.checking import patched_requirements, survey
from enginekiln.commands.inspection import inspect_wheel
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.lane import LANES, Lane, workspace_root
from enginekiln.lanes.pinning import pin_lane
from enginekiln.patches.series import read_series_if_any
from enginekiln.wheels.wheel import Wheel


def _build(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch)
    spec = chosen_spec(arguments)
    print(build_wheel(spec, chosen_series(spec, arguments.patches), arch, arguments.out))


def _bundle(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch)
    spec = chosen_spec(arguments)
    patches, series = chosen_series(spec, arguments.patches), arguments.patches or spec.patches
    build_bundle(spec, patches, series, arch, arguments.out)
    print(arguments.out)


def _inspect(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    with Wheel(arguments.wheel) as wheel:
        inspection = inspect_wheel(wheel, arch)
    if arguments.json:
        print_json(inspection.fields())
    else:
        print(inspection)


def _extensions(arguments: Arguments) -> None:
    spec = chosen_spec(arguments)
    found = survey(spec, chosen_series(spec, arguments.patches))
    if arguments.json:
        print_json({"extensions": [extension._asdict() for extension in found]})
    else:
        print("\n".join(map(str, found)) or f"No extension of {spec.release} can be compiled.")


def _pin(arguments: Arguments) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", arguments.lane):
        raise UsageError("a lane's name holds lower-case letters, digits and underscores only")
    path = (workspace_root() or Path()) / LANES / f"{arguments.lane}.json"
    spec = chosen_spec(arguments)
    # What the user chose outlasts a new lock, but a damaged lane does not stand in its way.
    earlier = None
    with suppress(InputError, FileNotFoundError):
        earlier = Lane.read(path)
    needs = patched_requirements(spec, read_series_if_any(earlier.patches) if earlier else [])
    target = spec.target._replace(python=arguments.python)
    atomic.write_bytes(path, pin_lane(path, spec.release, target, earlier, needs).render())
    print(path)


def register(commands: Commands) -> None:
    for name, run, text in (
        ("build", _build, "build a patched wheel for one architecture"),
        (
            "bundle",
            _bundle,
            "build a folder with that wheel and its whole runtime, to install offline",
        ),
    ):
        command = add_command(commands, name, run, text)
        add_spec(command)
        command.add_argument("--patches", type=Path, metavar="DIR", help="default: the lane's")
        command.add_argument("--arch", required=True, help=ARCH_HELP)
        command.add_argument("-o", "--out", type=Path, required=True, metavar="DIR")

    command = add_command(commands, "inspect", _inspect, "show a wheel's patches and GPU code")
    command.add_argument("wheel", type=Path)
    command.add_argument("--arch", help=ARCH_HELP)
    command.add_argument("--json", action="store_true")

    text = "read a release's build files, and list the extensions that Bazel can compile"
    command = add_command(commands, "extensions", _extensions, text)
    add_spec(command)
    command.add_argument("--patches", type=Path, metavar="DIR", help="default: the lane's")
    command.add_argument("--json", action="store_true")

    text = "write a lane: a release with its whole runtime locked"
    command = add_command(commands, "pin", _pin, text)
    command.add_argument("lane")
    add_spec(command)
