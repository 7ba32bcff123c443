"""The `enginekiln doctor` command."""

from pathlib import Path

from enginekiln.cli.options import Arguments, Commands, add_command, print_json
from enginekiln.commands.doctor.environment import find_environment
from enginekiln.commands.doctor.examination import examine
from enginekiln.commands.doctor.packages import read_requirements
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
    if arguments.json:
        summary = {"ok": not errors, "python": environment.python, "engines": engines}
        print_json(summary | {"findings": [finding._asdict() for finding in findings]})
    else:
        print(*(f"{name} {version}" for name, version in engines.items()), *findings, sep="\n")
        print(f"Errors: {errors}" if errors else "No errors.")
    return int(bool(errors))


def register(commands: Commands) -> None:
    command = add_command(commands, "doctor", _doctor, "check an installed engine before launch")
    command.add_argument("--python", metavar="PATH", help="the interpreter or environment to check")
    command.add_argument("--lane", help="require this lane's release, patches and lock")
    command.add_argument("--lock", type=Path, metavar="FILE", help="a bundle's requirements.txt")
    command.add_argument("--arch", help="the GPU to check for, in place of this machine's")
    command.add_argument("--json", action="store_true")
