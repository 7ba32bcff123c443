"""`enginekiln bundle`: build a folder with the patched wheel and its whole runtime."""

from argparse import ArgumentParser, Namespace

from enginekiln.cli import options, output
from enginekiln.pipeline.build import build_bundle


def configure(parser: ArgumentParser) -> None:
    options.add_build_options(parser, out="dist")


def run(arguments: Namespace) -> None:
    spec, archs = options.chosen_build(arguments, options.IndexUse.RUNTIME)
    options.warn_of_edits(spec, arguments)
    build_bundle(options.chosen_series(spec, arguments), archs, arguments.out)
    output.report(arguments, {"path": arguments.out}, arguments.out)
