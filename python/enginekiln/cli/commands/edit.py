"""`enginekiln edit`: open a series as a git work tree."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.reporting import say
from enginekiln.cli import options, output
from enginekiln.workspace.editing import open_work_tree
from enginekiln.workspace.lane_series import LaneSeries, locked_lane


def configure(parser: ArgumentParser) -> None:
    options.add_lane(parser, options.SERIES_HELP)


def run(arguments: Namespace) -> None:
    with locked_lane(arguments.lane.partition("/")[0]) as lane:
        open_work_tree(series := LaneSeries.of(lane, arguments.lane))
    say(f"Commit one patch at a time there, then run `enginekiln export {series.name}`.")
    output.report(arguments, {"path": series.tree.folder}, series.tree.folder)
