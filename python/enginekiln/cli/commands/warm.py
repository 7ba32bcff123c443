"""`enginekiln warm`: launch a recipe once on this GPU, and record what it compiles and tunes."""

import tempfile
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from enginekiln.base.errors import InputError, UsageError
from enginekiln.cli import options, output
from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import parse_archs
from enginekiln.lanes.recipe import find
from enginekiln.serving.builds import install_build
from enginekiln.serving.environment import reserved_environment
from enginekiln.serving.recording import recorder, saving


def configure(parser: ArgumentParser) -> None:
    options.add_lane(parser, "the recipe's name", "recipe")
    text = "launch with random weights, which need no download"
    parser.add_argument("--dummy-weights", action="store_true", help=text)
    parser.set_defaults(cpu=None, python=None, binaries=None, index=[], patches=None, without=[])


def run(arguments: Namespace) -> None:
    name = arguments.spec = arguments.recipe
    lane, recipe = find(name)
    if not recipe:
        raise UsageError(
            f"{name} is a lane, which has no model to launch. Write recipes/NAME.yaml with "
            f"`lane: {name}` and `model: MODEL`, and warm NAME."
        )
    if recipe.path.is_absolute():
        raise InputError(f"{name} is built in. Copy {recipe.path} into recipes/, and warm that.")
    recorder.require_cuda(lane.target.backend, recipe)
    archs = parse_archs(recorder.gpu_to_record(recipe).arch)
    options.warn_of_edits(spec := options.chosen_spec(arguments), arguments)
    all_series, tools = options.chosen_series(spec, arguments), partial(installed, "ptx")
    recipe = recipe._replace(env=spec.launch_variables())
    with reserved_environment(name) as environment, tempfile.TemporaryDirectory() as scratch:
        install_build(all_series, archs, environment)
        new = recorder.record(environment, recipe, arguments.dummy_weights, tools, Path(scratch))
        paths = saving.save(recipe, new, Path(scratch))
    output.report(arguments, {"paths": paths, **new._asdict()}, *paths)
