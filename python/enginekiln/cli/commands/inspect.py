"""`enginekiln inspect`: show a wheel's patches and GPU code."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.cli import options, output
from enginekiln.gpu.arch import parse_arch
from enginekiln.workspace.inspection import inspect_wheel


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("wheel", type=Path, help="any wheel, built by enginekiln or by upstream")
    options.add_arch(parser, "the GPU to count code for (default: the wheel's)")


def run(arguments: Namespace) -> None:
    arch = parse_arch(arguments.arch) if arguments.arch else None
    inspection = inspect_wheel(arguments.wheel, arch)
    output.report(arguments, inspection.fields(), inspection)
