"""The `enginekiln` command."""

import argparse
import os

from enginekiln.cli import executor, wheels
from enginekiln.errors import exit_code_of


def main(argv: list[str] | None = None) -> int:
    # `bazel run` starts programs in their runfiles, not where the user stands.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    parser = argparse.ArgumentParser(
        prog="enginekiln", description="Builds patched LLM engine wheels, one per GPU architecture."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (wheels, executor):
        group.register(commands)
    arguments = parser.parse_args(argv)
    return exit_code_of(lambda: arguments.run(arguments))
