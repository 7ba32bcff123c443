"""The `enginekiln` command."""

# Completion and progress bars are imported only when they are used.
# ruff: noqa: PLC0415

import argparse
import os
import signal
import sys

from enginekiln import __version__
from enginekiln.base import reporting
from enginekiln.base.errors import exit_code_of
from enginekiln.cli import doctor, executor, faults, housekeeping, patches, wheels
from enginekiln.pipeline import caching


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="enginekiln", description="Builds patched LLM engine wheels, one per GPU architecture."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (wheels, patches, faults, doctor, executor, housekeeping):
        group.register(commands)
    return parser


def _run(arguments: argparse.Namespace) -> int | None:
    with caching.locked(arguments.alone):
        code: int | None = arguments.run(arguments)
    return code


def main(argv: list[str] | None = None) -> int:
    # `bazel run` starts programs in their runfiles, not where the user stands.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    parser = make_parser()
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(parser)
    words = sys.argv[1:] if argv is None else argv
    # What follows `--` is the user's script's or command's.
    end = (
        words.index("--") if words[:1] in (["import"], ["bisect"]) and "--" in words else len(words)
    )
    defaults = argparse.Namespace(rest=words[end + 1 :], json=False, alone=False)
    arguments = parser.parse_args(words[:end], defaults)
    if sys.stderr.isatty():
        from enginekiln.cli.terminal import Bars

        reporting.display = Bars()
    # So that scratch files are removed, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return exit_code_of(lambda: _run(arguments))
