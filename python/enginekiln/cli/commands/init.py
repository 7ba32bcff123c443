"""`enginekiln init`: create a repository with one lane."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.base import host
from enginekiln.cli import options, output
from enginekiln.engines import ENGINES
from enginekiln.workspace.init.own_pin import choose_own_pin
from enginekiln.workspace.init.repository import write_repository


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the new repository, which names the lane too")
    options.add_spec(parser, default=next(iter(ENGINES)))
    text = "git+URL@COMMIT, for Bazel and CI (default: where this enginekiln was installed from)"
    parser.add_argument("--enginekiln", metavar="PIN", help=text)


def run(arguments: Namespace) -> None:
    own_pin = choose_own_pin(arguments.enginekiln)
    spec = options.chosen_spec(arguments, index_use=options.IndexUse.RUNTIME)
    lane = write_repository(arguments.folder, spec, own_pin)
    fields = {"path": arguments.folder, "lane": lane.name, "release": str(lane.release)}
    text = f"{arguments.folder} has the lane {lane.name}, at {lane.release}. In that folder, run:"
    cpu = "" if spec.target.cpu == host.cpu() else f" --cpu {spec.target.cpu}"
    commands = [f"  enginekiln build {lane.name} --arch sm120{cpu} -o dist"]
    commands += [f"or, with a GPU:\n  enginekiln serve {lane.name} -- MODEL"] * (not cpu)
    output.report(arguments, fields, text, *commands)
