"""The `enginekiln` command."""

import argparse
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from enginekiln import atomic
from enginekiln.arch import ARCHITECTURES, parse_arch
from enginekiln.build import build_wheel
from enginekiln.errors import InputError, UsageError, exit_code_of
from enginekiln.inspection import inspect_wheel
from enginekiln.lane import DEFAULT_PYTHON, LANES, workspace_root
from enginekiln.pinning import pin_lane
from enginekiln.releases import Spec, resolve
from enginekiln.series import Patch, read_series
from enginekiln.wheel import Wheel

Arguments = argparse.Namespace
_ARCH_HELP = f"one of {' '.join(map(str, ARCHITECTURES))}; sm_120, 120 and 12.0 also work"


def _series(spec: Spec, folder: Path | None) -> list[Patch]:
    if folder:
        patches = read_series(folder)
        if not patches and not (folder / "series").exists():
            raise InputError(
                f"{folder} has no series, *.patch or *.diff file. "
                "For a script or an overlay folder, apply it to a checkout and save `git diff`."
            )
        return patches
    return read_series(spec.lane.patches) if spec.lane and spec.lane.patches.exists() else []


def _build(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch)
    spec = resolve(arguments.spec, arguments.python)
    print(build_wheel(spec.release, _series(spec, arguments.patches), arch, arguments.out))


def _inspect(arguments: Arguments) -> None:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    with Wheel(arguments.wheel) as wheel:
        inspection = inspect_wheel(wheel, arch)
    print(json.dumps(inspection.fields(), indent=2) if arguments.json else inspection)


def _pin(arguments: Arguments) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", arguments.lane):
        raise UsageError("a lane's name holds lower-case letters, digits and underscores only")
    path = (workspace_root() or Path()) / LANES / f"{arguments.lane}.json"
    release = resolve(arguments.spec, arguments.python).release
    atomic.write_bytes(path, pin_lane(path, release, arguments.python).render())
    print(path)


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise argparse.ArgumentTypeError(f"write {text!r} like {DEFAULT_PYTHON}")
    return text


def _add_spec(command: argparse.ArgumentParser) -> None:
    command.add_argument("spec", help="a lane, a release such as vllm==0.28.0, or a wheel's path")
    command.add_argument(
        "--python",
        type=_python_version,
        default=DEFAULT_PYTHON,
        help="the CPython version to pick a release's wheel for (default: %(default)s)",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="enginekiln", description="Builds patched LLM engine wheels, one per GPU architecture."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[Arguments], int | None], text: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        return command

    command = add("build", _build, "build a patched wheel for one architecture")
    _add_spec(command)
    command.add_argument("--patches", type=Path, metavar="DIR", help="default: the lane's")
    command.add_argument("--arch", required=True, help=_ARCH_HELP)
    command.add_argument("-o", "--out", type=Path, required=True, metavar="DIR")

    command = add("inspect", _inspect, "show a wheel's patches and GPU code")
    command.add_argument("wheel", type=Path)
    command.add_argument("--arch", help=_ARCH_HELP)
    command.add_argument("--json", action="store_true")

    command = add("pin", _pin, "write a lane: a release with its whole runtime locked")
    command.add_argument("lane")
    _add_spec(command)
    return parser


def main(argv: list[str] | None = None) -> int:
    # `bazel run` starts programs in their runfiles, not where the user stands.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    arguments = _parser().parse_args(argv)
    return exit_code_of(lambda: arguments.run(arguments))
