"""The steps that prepare a comparison of a patched engine with the same one without patches."""

import json

from enginekiln.base.folders import lock_path
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.pin import read_lock
from enginekiln.gpu.arch import Archs
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.graph.package import step_name
from enginekiln.pipeline.selection import only
from enginekiln.pipeline.step import Argument, Step


def upstream_tests(graph: Graph) -> Step:
    """Return the step that writes upstream's tests, those to run, and pytest."""
    engine = graph.engine
    arguments: dict[str, Argument] = {
        "wheel": engine.upstream,
        "sources": engine.sources,
        "patches": engine.patches,
        # They are pure Python, so one lock serves every CPU.
        "tools": read_lock(lock_path("upstream_tests", DEFAULT_CPU)),
    }
    name, message = step_name(engine.name, (), "tests"), "Looking for upstream's tests"
    return Step(name, "upstream_tests.gather", arguments, message)


def comparison(graph: Graph, archs: Archs) -> Step:
    """Return the step that writes both bundles, upstream's tests and the recipe's settings."""
    spec, patched = graph.engine.spec, graph.bundle(archs)
    unpatched = Graph(only(graph.all_series, []), graph.runner).bundle(archs)
    recipe = {"model": spec.recipe.model, "args": spec.recipe.args} if spec.recipe else {}
    arguments: dict[str, Argument] = {
        **patched.arguments,
        "unpatched": unpatched.arguments["wheels"],
        "tests": upstream_tests(graph).output,
        "recipe": json.dumps({**recipe, "env": spec.launch_variables()}),
    }
    return Step(
        step_name("lane", archs, "comparison"),
        "comparison.write_comparison",
        arguments,
        f"Writing the bundles of {spec.name} with and without its patches",
        placement="in place",
    )
