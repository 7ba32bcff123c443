"""`enginekiln image`: build an OCI image layout, and optionally push it to a registry."""

from argparse import ArgumentParser, Namespace

from enginekiln.base.reporting import say
from enginekiln.cli import options, output
from enginekiln.fetch.toolchains import find_program
from enginekiln.oci import registry
from enginekiln.pipeline.build import build_image


def configure(parser: ArgumentParser) -> None:
    options.add_build_options(parser, out="dist/image")
    text = "a layout, an archive or a registry's image to build on (default: pinned packages)"
    parser.add_argument("--base", metavar="IMAGE", help=text)
    text = "also push the image to this name in a registry, with Docker's or Podman's login"
    parser.add_argument("--push", metavar="IMAGE", help=text)


def run(arguments: Namespace) -> None:
    out = arguments.out
    if arguments.push:
        registry.parse(arguments.push)  # Refuses a bad name before the build, not after it.
    # An image that is patched where it is brings its own runtime.
    is_patched = arguments.spec.startswith("oci:") and not arguments.base
    index_use = options.IndexUse.NOTHING if is_patched else options.IndexUse.RUNTIME
    spec, archs = options.chosen_build(arguments, index_use)
    all_series = options.chosen_series(spec, arguments)
    options.warn_of_edits(spec, arguments)
    digest, tag = build_image(all_series, archs, arguments.base, out)
    if arguments.push:
        registry.push(out, arguments.push, find_program)
    say(f"{tag} is {digest}")
    output.report(arguments, {"path": out, "digest": digest, "tag": tag}, out)
