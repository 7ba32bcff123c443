"""`enginekiln diff`: compare the patches, files, packages and GPU code of two builds."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack

from enginekiln.cli import options, output
from enginekiln.lanes.specs import origin_of_spec
from enginekiln.workspace import comparing


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("a", help=options.SPEC_HELP)
    parser.add_argument("b", help="what to compare it with, in any of the same forms")
    options.add_spec_options(parser)
    parser.set_defaults(patches=None, without=[])


def _read_side(text: str, arguments: Namespace, stack: ExitStack) -> comparing.Side:
    if text.startswith("env:"):
        return comparing.side_of_install(text.removeprefix("env:"))
    origin, _location = origin_of_spec(text) or (None, "")
    binaries = arguments.binaries if origin and origin.is_source_tree else None
    one_side = Namespace(**vars(arguments) | {"spec": text, "binaries": binaries})
    spec = options.chosen_spec(one_side, any_lock=True)
    return comparing.side_of_series(options.chosen_series(spec, one_side), stack)


def run(arguments: Namespace) -> None:
    with ExitStack() as stack:
        a, b = (_read_side(text, arguments, stack) for text in (arguments.a, arguments.b))
        comparison = comparing.compare(a, b)
    output.report(arguments, comparison.fields(), comparison)
