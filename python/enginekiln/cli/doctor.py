"""The `enginekiln doctor` command."""

from pathlib import Path

from enginekiln.cli.options import Arguments, Commands, add_arch, add_command, add_lane, report
from enginekiln.doctor.environment import find_environment
from enginekiln.doctor.examination import examine
from enginekiln.doctor.packages import read_requirements
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.lane import find_lane


def _doctor(arguments: Arguments) -> int:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    lane = find_lane(arguments.lane) if arguments.lane else None
    lock = read_requirements(arguments.lock) if arguments.lock else None
    environment = find_environment(arguments.python)
    findings = list(examine(environment, lane, lock, arch))
    errors = sum(finding.level == "error" for finding in findings)
    engines = {engine.name: engine.version for engine in environment.engines}
    fields = {"ok": not errors, "python": environment.python, "engines": engines}
    report(
        arguments,
        fields | {"findings": [finding._asdict() for finding in findings]},
        *(f"{name} {version}" for name, version in engines.items()),
        *findings,
        f"Errors: {errors}" if errors else "No errors.",
    )
    return int(bool(errors))


def register(commands: Commands) -> None:
    command = add_command(commands, "doctor", _doctor, "check an installed engine before launch")
    command.add_argument("--python", metavar="PATH", help="the interpreter or environment to check")
    add_lane(command, "require this lane's release, patches and lock", "--lane")
    command.add_argument("--lock", type=Path, metavar="FILE", help="a bundle's requirements.txt")
    add_arch(command, "the GPU to check for, in place of this machine's")
