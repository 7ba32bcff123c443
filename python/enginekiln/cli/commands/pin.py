"""`enginekiln pin`: write a lane's lock, or add a lock for another CPU to a lane."""

import re
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import UsageError
from enginekiln.cli import options, output
from enginekiln.lanes.lane import LANES, workspace_root
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.pipeline import locking


def configure(parser: ArgumentParser) -> None:
    options.add_lane(parser, "the lane's name, which is also its file's in third_party/lanes")
    options.add_spec(parser)
    text = "add or replace a package: a requirement, or a wheel"
    options.add_repeated(parser, "--with", "PACKAGE", text)
    options.add_repeated(parser, "--remove", "NAME", "take a package out of the runtime")
    options.add_repeated(parser, "--reset", "NAME", "undo an earlier --with or --remove")


def run(arguments: Namespace) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", arguments.lane):
        raise UsageError("a lane's name holds lower-case letters, digits and underscores only")
    path = (workspace_root() or Path()) / LANES / f"{arguments.lane}.json"
    with transaction.changing(path.parent):
        spec = options.chosen_spec(arguments, any_lock=True)
        target = options.chosen_target(arguments) if spec.lane else spec.target
        changes = OverrideEdits.parse(vars(arguments)["with"], arguments.remove, arguments.reset)
        locks = locking.pin(path, spec, target, partial(options.spec_for, arguments), changes)
    paths = [lock.path for lock in locks]
    fields = {"path": paths[0], "paths": paths, "release": str(spec.release)}
    output.report(arguments, fields, *paths)
