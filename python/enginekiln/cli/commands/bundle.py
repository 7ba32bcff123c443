"""`enginekiln bundle`: build a folder with the patched wheel and its whole runtime."""

from argparse import ArgumentParser, Namespace

from enginekiln.cli import options, output
from enginekiln.gpu.arch import parse_archs
from enginekiln.pipeline.build import build_bundle


def configure(parser: ArgumentParser) -> None:
    options.add_build_options(parser)


def run(arguments: Namespace) -> None:
    archs = parse_archs(arguments.arch)
    spec = options.chosen_build_spec(arguments, archs, options.IndexUse.RUNTIME)
    build_bundle(options.chosen_series(spec, arguments), archs, arguments.out)
    output.report(arguments, {"path": arguments.out}, arguments.out)
