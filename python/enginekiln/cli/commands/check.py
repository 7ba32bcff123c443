"""`enginekiln check`: report how each patch of a series fits a release."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.pipeline.checking import check_series, summary


def configure(parser: ArgumentParser) -> None:
    options.add_spec(parser)
    options.add_patches(parser, has_without=True)


def run(arguments: Namespace) -> int:
    spec = options.chosen_spec(arguments, any_lock=True)
    if not (folder := arguments.patches or spec.patches):
        raise UsageError("give --patches the series to check, such as patches/vllm")
    all_series = options.chosen_series(spec, arguments)
    verdicts = [v for s in all_series for v in check_series(s.spec, s.patches, s.prefix)]
    fields = {"release": str(spec.release), "patches": [verdict.fields() for verdict in verdicts]}
    last = f"{folder} has no patches."
    last = f"On {spec.release}, of {summary(verdicts)}." if verdicts else last
    output.report(arguments, fields, *verdicts, last)
    return int(any(verdict.status != "applies" for verdict in verdicts))
