"""`enginekiln status`: list the lanes, recipes, unexported edits and environments."""

from argparse import ArgumentParser, Namespace

from enginekiln.cli import output
from enginekiln.serving.status import status

_HEADINGS = {"edits": "Edits that are not exported"}


def configure(parser: ArgumentParser) -> None:
    parser.epilog = "It changes nothing, and downloads nothing."


def run(arguments: Namespace) -> None:
    sections, lines = status(), []
    for name, entries in sections.items():
        lines.append(f"{_HEADINGS.get(name, name.title())}:{' none' * (not entries)}")
        lines += (f"  {entry.text}" for entry in entries)
    fields = {name: [entry.fields for entry in entries] for name, entries in sections.items()}
    output.report(arguments, fields, *lines)
