"""`enginekiln export`: write a work tree back as its series, or finish an upgrade that stopped."""

from argparse import ArgumentParser, Namespace

from enginekiln.cli import options, output
from enginekiln.workspace import upgrading
from enginekiln.workspace.editing import export_work_tree
from enginekiln.workspace.lane_series import LaneSeries, locked_lane


def configure(parser: ArgumentParser) -> None:
    options.add_lane(parser, options.SERIES_HELP)
    text = "export even if the series has changed since `edit`"
    parser.add_argument("--force", action="store_true", help=text)


def run(arguments: Namespace) -> None:
    with locked_lane(arguments.lane.partition("/")[0]) as lane:
        if pending := upgrading.pending_upgrade(lane):
            upgraded = upgrading.finish(lane, pending, arguments.force)
            output.report(arguments, upgraded.fields(), upgraded)
            return
        writes = export_work_tree(LaneSeries.of(lane, arguments.lane), arguments.force)
    removed = [path for path, data in writes.items() if data is None]
    fields = {"written": [path for path in writes if path not in removed], "removed": removed}
    lines = [f"{'removed' if path in removed else 'wrote'} {path}" for path in writes]
    output.report(arguments, fields, *(lines or ["The series is as the work tree has it."]))
