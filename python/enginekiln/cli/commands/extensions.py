"""`enginekiln extensions`: list the native extensions of a release that can be compiled."""

from argparse import ArgumentParser, Namespace

from enginekiln.cli import options, output
from enginekiln.lanes.native_sources import with_all_sources
from enginekiln.pipeline.checking import list_extensions


def configure(parser: ArgumentParser) -> None:
    options.add_spec(parser)
    options.add_patches(parser)


def run(arguments: Namespace) -> None:
    spec = options.chosen_spec(arguments, any_lock=True, index_use=options.IndexUse.NOTHING)
    if spec.release.folders:  # Such a package never comes with its sources.
        spec = with_all_sources(spec)
    found = list_extensions(spec, options.chosen_patches(spec, arguments.patches))
    lines = list(map(str, found)) or [f"No extension of {spec.release} can be compiled."]
    output.report(arguments, {"extensions": [extension._asdict() for extension in found]}, *lines)
