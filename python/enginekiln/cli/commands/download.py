"""`enginekiln download`: gather downloads into one folder, for a machine with no network."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from enginekiln.base.errors import UsageError
from enginekiln.base.size import format_size
from enginekiln.cli import output
from enginekiln.executor import buildbox, software
from enginekiln.fetch import offline, store
from enginekiln.pipeline import caching, gathering


def configure(parser: ArgumentParser) -> None:
    parser.epilog = (
        f"Flags after `--` go to Bazel. To use the folder, set {offline.VARIABLE} to it."
    )
    text = "a Bazel target, or the name of a pinned file"
    parser.add_argument("names", nargs="*", metavar="TARGET", help=text)
    parser.add_argument("--executor", action="store_true", help="add what the executor runs")
    text = "the folder to fill; what it holds already stays"
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help=text)


def run(arguments: Namespace) -> None:
    names, out = arguments.names, arguments.out
    targets = list(filter(gathering.is_target, names))
    if not (names or arguments.executor):
        raise UsageError("name what to download: Bazel's targets, pinned files or --executor.")
    if arguments.rest and not targets:
        raise UsageError("the flags after `--` are for Bazel, so name a target too.")
    pins = gathering.pins_named([name for name in names if name not in targets])
    bazel = gathering.find_bazel() if targets else ""
    with gathering.downloading_into(out):
        store.fetch_all(pins)
        if arguments.executor:
            store.fetch_all(software.pins())
            buildbox.pack_into(out)
        if targets:
            gathering.fetch_for_targets(bazel, targets, arguments.rest)
    count = len(offline.files_in(out))
    size = caching.size_of(out / offline.FILES)
    output.report(
        arguments,
        {"path": out, "files": count, "bytes": size},
        f"{out} holds {count} downloads, {format_size(size)} in all. To work from it, run:",
        f"  export {offline.VARIABLE}={shlex.quote(str(out.absolute()))}",
    )
