"""`enginekiln doctor`: check an installed engine before launch."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.cli import options, output
from enginekiln.doctor.environment import find_environment
from enginekiln.doctor.examination import examine
from enginekiln.doctor.packages import read_requirements
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.recipe import find


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help="the interpreter or environment to check")
    options.add_lane(parser, "require this lane's or recipe's release, patches and lock", "--lane")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="a bundle's requirements.txt")
    options.add_arch(parser, "the GPU to check for, in place of this machine's")


def run(arguments: Namespace) -> int:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    lane, recipe = find(arguments.lane) if arguments.lane else (None, None)
    lock = read_requirements(arguments.lock) if arguments.lock else None
    environment = find_environment(arguments.python)
    findings = list(examine(environment, lane, lock, arch, recipe))
    errors = sum(finding.level == "error" for finding in findings)
    engines = {engine.name: engine.version for engine in environment.engines}
    fields = {"ok": not errors, "python": environment.python, "engines": engines}
    fields["findings"] = [finding._asdict() for finding in findings]
    lines = [*(f"{name} {version}" for name, version in engines.items()), *findings]
    output.report(arguments, fields, *lines, f"Errors: {errors}" if errors else "No errors.")
    return int(bool(errors))
