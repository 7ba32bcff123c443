"""`enginekiln build`: build a patched wheel."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.reporting import note
from enginekiln.cli import options, output
from enginekiln.patches.series import companion_folders
from enginekiln.pipeline.build import build_wheel, remove_earlier_build
from enginekiln.pipeline.selection import own_series, without


def configure(parser: ArgumentParser) -> None:
    options.add_build_options(parser, out="dist")


def run(arguments: Namespace) -> None:
    spec, archs = options.chosen_build(arguments, options.IndexUse.NOTHING)
    patches = options.chosen_patches(spec, arguments.patches)
    folder = arguments.patches or spec.patches
    for name, inner in (companion_folders(folder) if folder else {}).items():
        if spec.lane:
            spec.lane.companion(name)  # Refuses a folder for a package that the lane lacks.
        else:
            note(f"{inner} is for another package, so only a bundle has those patches")
    (series,) = without([own_series(spec, patches, folder)], arguments.without)
    options.warn_of_edits(spec, arguments, is_one_wheel=True)
    wheel = build_wheel(spec, series.patches, archs, arguments.out)
    if spec.lane and not arguments.patches:
        remove_earlier_build(wheel, spec, archs, arguments.without)
    output.report(arguments, {"path": wheel}, wheel)
