"""The `enginekiln` command."""

import argparse
import os
import signal
import sys

from enginekiln.base.errors import exit_code_of
from enginekiln.cli import doctor, executor, patches, wheels


def main(argv: list[str] | None = None) -> int:
    # `bazel run` starts programs in their runfiles, not where the user stands.
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    parser = argparse.ArgumentParser(
        prog="enginekiln", description="Builds patched LLM engine wheels, one per GPU architecture."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (wheels, patches, doctor, executor):
        group.register(commands)
    words = sys.argv[1:] if argv is None else argv
    # What follows `--` is an imported script's.
    end = words.index("--") if words[:1] == ["import"] and "--" in words else len(words)
    arguments = parser.parse_args(words[:end], argparse.Namespace(rest=words[end + 1 :]))
    # So that scratch files are removed, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return exit_code_of(lambda: arguments.run(arguments))
