"""`enginekiln diff`: compare the patches, files, packages and GPU code of two builds."""

import os
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.lanes.recipe import known_names
from enginekiln.lanes.specs import origin_of_spec
from enginekiln.workspace import comparing

# The value of each option when it is not given.
_UNSET: dict[str, object] = {"python": None, "cpu": None, "index": [], "binaries": None}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("a", help=options.SPEC_HELP)
    parser.add_argument("b", help="what to compare it with, in any of the same forms")
    options.add_spec_options(parser)
    parser.set_defaults(patches=None, without=[])


def _options_for(text: str) -> set[str]:
    """Name the options that bear on one side of the comparison."""
    if text.startswith("env:"):
        return set()
    origin, _location = origin_of_spec(text) or (None, "")
    is_lane = not origin and text.partition("/")[0] in known_names()
    if origin.is_source_tree if origin else not is_lane and os.path.isdir(text):
        return {"python", "cpu", "index", "binaries"}
    return {"python", "cpu"} if origin or is_lane else {"python", "cpu", "index"}


def _read_side(text: str, arguments: Namespace, stack: ExitStack) -> comparing.Side:
    if text.startswith("env:"):
        return comparing.side_of_install(text.removeprefix("env:"))
    unused = {name: unset for name, unset in _UNSET.items() if name not in _options_for(text)}
    one_side = Namespace(**vars(arguments) | unused | {"spec": text})
    spec = options.chosen_spec(one_side, any_lock=True)
    return comparing.side_of_series(options.chosen_series(spec, one_side), stack)


def run(arguments: Namespace) -> None:
    for name in _UNSET.keys() - _options_for(arguments.a) - _options_for(arguments.b):
        if vars(arguments)[name]:
            raise UsageError(f"--{name} has no effect on either side. Leave it out.")
    with ExitStack() as stack:
        a, b = (_read_side(text, arguments, stack) for text in (arguments.a, arguments.b))
        comparison = comparing.compare(a, b)
    output.report(arguments, comparison.fields(), comparison)
