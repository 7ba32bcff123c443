"""The options that control a command's output, and the printing of its result as text or JSON."""

import json
import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from functools import partial

from enginekiln.base import reporting
from enginekiln.base.document import FORMAT
from enginekiln.base.reporting import Level


def add_output_options(parser: ArgumentParser, has_json: bool = True) -> None:
    """Add --quiet, --verbose and --json."""
    # None has a default, which would undo the same flag given before the command's name.
    group = parser.add_argument_group("output", argument_default=SUPPRESS)
    add_level = partial(group.add_argument, action="store_const", dest="level")
    add_level("-q", "--quiet", const=Level.QUIET, help="print only the result, warnings and errors")
    text = "also name each download and each program that is run"
    add_level("-v", "--verbose", const=Level.VERBOSE, help=text)
    if has_json:
        group.add_argument("--json", action="store_true", help="print the result as JSON")


def set_runner(parser: ArgumentParser, run: Callable[[Namespace], int | None]) -> None:
    """Make `run` the function behind a command, and give the command the output options."""
    parser.set_defaults(run=run)
    add_output_options(parser)


def set_level(arguments: Namespace) -> None:
    """Make --quiet or --verbose take effect."""
    reporting.level = getattr(arguments, "level", Level.NORMAL)


def report(arguments: Namespace, fields: Mapping[str, object], *lines: object) -> None:
    """Print a command's result: `fields` with --json, and otherwise `lines`."""
    if arguments.json:
        print(json.dumps({"format": FORMAT, **fields}, indent=2, default=os.fspath))
    else:
        print(*lines, sep="\n")
