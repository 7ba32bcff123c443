"""`enginekiln bisect`: find the first patch of a series with which a command fails."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.gpu.arch import parse_archs
from enginekiln.workspace import bisecting


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Give the command after `--`. The patched packages come first on its PYTHONPATH, and "
        "{wheel} and ENGINEKILN_WHEEL name the engine's wheel. The command must exit with 0 if "
        "all is well, with 125 if it cannot tell, and with any other code on the fault."
    )
    options.add_spec(parser)
    options.add_patches(parser, has_without=True)
    options.add_arch(parser, "the GPUs (default: this machine's)")


def run(arguments: Namespace) -> int:
    if not arguments.rest:
        raise UsageError("give the command after `--`, as in: enginekiln bisect vllm -- ./try.sh")
    archs = parse_archs(arguments.arch) if arguments.arch else ()
    all_series = options.chosen_series(spec := options.chosen_spec(arguments), arguments)
    options.warn_of_edits(spec, arguments)
    outcome = bisecting.bisect(all_series, archs or bisecting.default_archs(spec), arguments.rest)
    output.report(arguments, {"patch": outcome.patch, **outcome._asdict()}, outcome)
    return int(not outcome.patch)
