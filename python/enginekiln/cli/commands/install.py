"""`enginekiln install`: make a virtual environment hold a build."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.cli import options, output
from enginekiln.serving import status
from enginekiln.serving.builds import install_build
from enginekiln.serving.environment import Environment


def configure(parser: ArgumentParser) -> None:
    options.add_build_options(parser)
    text = "the virtual environment, which is created if it does not exist"
    parser.add_argument("--into", type=Path, required=True, metavar="ENV", help=text)


def run(arguments: Namespace) -> None:
    spec, archs = options.chosen_build(arguments, options.IndexUse.RUNTIME)
    all_series = options.edited_series(spec, arguments)
    environment = Environment(arguments.into.absolute(), has_pip=True)
    status.remember(environment.folder)
    changes = install_build(all_series, archs, environment)
    fields = {"path": arguments.into, **changes._asdict()}
    output.report(arguments, fields, f"{arguments.into}: {changes}.")
