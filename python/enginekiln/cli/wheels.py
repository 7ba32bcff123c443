"""The commands that build and examine wheels, bundles and images."""

import re
from functools import partial
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import UsageError
from enginekiln.base.reporting import note, say
from enginekiln.cli.options import (
    Arguments,
    Commands,
    add_arch,
    add_command,
    add_lane,
    add_patches,
    add_spec,
    add_without,
    all_chosen_series,
    chosen_series,
    chosen_spec,
    chosen_target,
    report,
    spec_for,
)
from enginekiln.fetch.toolchains import find_program
from enginekiln.gpu.arch import parse_arch, parse_archs
from enginekiln.lanes.lane import LANES, workspace_root
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.lanes.specs import CompileOptions, Spec
from enginekiln.oci import registry
from enginekiln.patches.series import companion_folders
from enginekiln.pipeline import locking
from enginekiln.pipeline.build import build_wheel
from enginekiln.pipeline.bundling import build_bundle
from enginekiln.pipeline.checking import survey
from enginekiln.pipeline.imaging.workflow import build_image
from enginekiln.pipeline.selection import Series, without
from enginekiln.wheels.wheel import Wheel
from enginekiln.workspace.inspection import inspect_wheel

_COMPILES = {
    "extensions": "compile every extension whole, not only the sources that a patch reaches",
    "ptx": "compile the code that would reach the GPU only as PTX, so that the driver need not",
}


def _compiled_spec(arguments: Arguments) -> Spec:
    compiling = CompileOptions(arguments.compile_extensions, arguments.compile_ptx)
    return chosen_spec(arguments)._replace(compiling=compiling)


def _build(arguments: Arguments) -> None:
    archs = parse_archs(arguments.arch)
    spec = _compiled_spec(arguments)
    patches, folder = chosen_series(spec, arguments.patches), arguments.patches or spec.patches
    for name, inner in (companion_folders(folder) if folder else {}).items():
        if spec.lane:
            spec.lane.companion(name)
        else:
            note(f"{inner} is for another package, so only a bundle has those patches")
    (series,) = without([Series(spec, patches)], arguments.without)
    wheel = build_wheel(spec, series.patches, archs, arguments.out)
    report(arguments, {"path": wheel}, wheel)


def _bundle(arguments: Arguments) -> None:
    archs = parse_archs(arguments.arch)
    build_bundle(all_chosen_series(_compiled_spec(arguments), arguments), archs, arguments.out)
    report(arguments, {"path": arguments.out}, arguments.out)


def _image(arguments: Arguments) -> None:
    archs = parse_archs(arguments.arch)
    if arguments.push:
        registry.parse(arguments.push)
    all_series = all_chosen_series(_compiled_spec(arguments), arguments)
    digest, tag = build_image(all_series, archs, arguments.base, arguments.out)
    if arguments.push:
        registry.push(arguments.out, arguments.push, find_program)
    say(f"{tag} is {digest}")
    report(arguments, {"path": arguments.out, "digest": digest, "tag": tag}, arguments.out)


def _inspect(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    with Wheel(arguments.wheel) as wheel:
        inspection = inspect_wheel(wheel, arch)
    report(arguments, inspection.fields(), inspection)


def _extensions(arguments: Arguments) -> None:
    spec = chosen_spec(arguments, any_lock=True)
    found = survey(spec, chosen_series(spec, arguments.patches))
    text = "\n".join(map(str, found)) or f"No extension of {spec.release} can be compiled."
    report(arguments, {"extensions": [extension._asdict() for extension in found]}, text)


def _pin(arguments: Arguments) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", arguments.lane):
        raise UsageError("a lane's name holds lower-case letters, digits and underscores only")
    path = (workspace_root() or Path()) / LANES / f"{arguments.lane}.json"
    with transaction.changing(path.parent):
        spec, target = chosen_spec(arguments, any_lock=True), chosen_target(arguments)
        target = target if spec.lane else spec.target
        changes = OverrideEdits.parse(arguments.added, arguments.remove, arguments.reset)
        locks = locking.pin(path, spec, target, partial(spec_for, arguments), changes)
    paths = [lock.path for lock in locks]
    report(arguments, {"path": paths[0], "paths": paths, "release": str(spec.release)}, *paths)


def register(commands: Commands) -> None:
    for name, run, text in (
        ("build", _build, "build a patched wheel"),
        (
            "bundle",
            _bundle,
            "build a folder with that wheel and its whole runtime, to install offline",
        ),
        ("image", _image, "build an OCI image that serves, as a layout, with no Docker daemon"),
    ):
        command = add_command(commands, name, run, text)
        add_spec(command)
        add_patches(command)
        add_without(command)
        add_arch(command, "the GPU, or several with commas between them", required=True)
        command.add_argument(
            "-o", "--out", type=Path, required=True, metavar="DIR", help="the folder to write into"
        )
        for what, purpose in _COMPILES.items():
            command.add_argument(f"--compile-{what}", action="store_true", help=purpose)
    text = "a layout, an archive or a registry's image to build on (default: pinned packages)"
    command.add_argument("--base", metavar="IMAGE", help=text)
    text = "also send it to this name in a registry, with Docker's or Podman's login"
    command.add_argument("--push", metavar="IMAGE", help=text)

    command = add_command(commands, "inspect", _inspect, "show a wheel's patches and GPU code")
    command.add_argument("wheel", type=Path, help="any wheel, ours or upstream's")
    add_arch(command, "the GPU to count code for (default: the wheel's)")

    text = "read a release's build files, and list the extensions that can be compiled"
    command = add_command(commands, "extensions", _extensions, text)
    add_spec(command)
    add_patches(command)

    text = "write a lane, or add a CPU to one: a release with its whole runtime locked"
    command = add_command(commands, "pin", _pin, text)
    add_lane(command, "the name of the file in third_party/lanes")
    add_spec(command)
    for flag, name, value, text in (
        ("--with", "added", "PACKAGE", "add or replace a package: a requirement, or a wheel"),
        ("--remove", "remove", "NAME", "take a package out of the runtime"),
        ("--reset", "reset", "NAME", "undo an earlier --with or --remove"),
    ):
        command.add_argument(flag, dest=name, action="append", default=[], metavar=value, help=text)
