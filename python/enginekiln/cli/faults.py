"""The commands that find the patch or the package at fault."""

import argparse
from contextlib import ExitStack

from enginekiln.base.errors import UsageError
from enginekiln.base.reporting import note
from enginekiln.cli.options import (
    SPEC_HELP,
    Arguments,
    Commands,
    add_arch,
    add_command,
    add_patches,
    add_spec,
    add_target,
    add_without,
    all_chosen_series,
    chosen_spec,
    report,
)
from enginekiln.gpu.arch import ARCHITECTURES, Archs, parse_archs, visible_gpus
from enginekiln.lanes.specs import origin_of_spec
from enginekiln.workspace import bisecting, comparing

_WITH_NO_GPU = "sm120"


def _side(text: str, arguments: Arguments, stack: ExitStack) -> comparing.Side:
    if text.startswith("env:"):
        return comparing.side_of_install(text.removeprefix("env:"))
    place = origin_of_spec(text)
    binaries = arguments.binaries if place and place[0].is_source_tree else None
    own = argparse.Namespace(**vars(arguments) | {"spec": text, "binaries": binaries}, patches=None)
    return comparing.side_of_series(all_chosen_series(chosen_spec(own, any_lock=True), own), stack)


def _diff(arguments: Arguments) -> None:
    with ExitStack() as stack:
        a, b = (_side(text, arguments, stack) for text in (arguments.a, arguments.b))
        difference = comparing.compare(a, b)
    report(arguments, difference.fields(), difference)


def _this_machines_gpus() -> Archs:
    visible = {gpu.arch for gpu in visible_gpus()}
    if not (archs := tuple(arch for arch in ARCHITECTURES if str(arch) in visible)):
        note(f"no known GPU is visible, so the wheels are for {_WITH_NO_GPU}. See --arch")
    return archs or parse_archs(_WITH_NO_GPU)


def _bisect(arguments: Arguments) -> int:
    if not arguments.rest:
        raise UsageError("give the command after `--`, as in: enginekiln bisect vllm -- ./try.sh")
    archs = parse_archs(arguments.arch) if arguments.arch else _this_machines_gpus()
    all_series = all_chosen_series(chosen_spec(arguments), arguments)
    outcome = bisecting.bisect(all_series, archs, arguments.rest)
    report(arguments, {"patch": outcome.patch, **outcome._asdict()}, outcome)
    return int(not outcome.patch)


def register(commands: Commands) -> None:
    text = "compare the patches, files, packages and GPU code of two wheels, lanes or installs"
    command = add_command(commands, "diff", _diff, text)
    command.add_argument("a", help=SPEC_HELP)
    command.add_argument("b", help="another")
    add_target(command)

    text = "run a command on parts of a series, and name the first patch with which it fails"
    command = add_command(commands, "bisect", _bisect, text)
    command.epilog = (
        "The command follows `--`. It finds the patched packages first on PYTHONPATH, and their "
        "wheel as {wheel} and in ENGINEKILN_WHEEL. It exits with 0 if all is well, with 125 if it "
        "cannot tell, and otherwise with any other code."
    )
    add_spec(command)
    add_patches(command)
    add_without(command)
    add_arch(command, "the GPUs (default: this machine's)")
