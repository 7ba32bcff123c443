"""Makes an environment hold what a build graph gives, and builds only the wheels that it lacks."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.derived import code_digest
from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.recordings import read_recordings
from enginekiln.patches.series import patch_set
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Output
from enginekiln.serving.environment import Environment, reserved_environment
from enginekiln.serving.installing import Changes, Contents, Wanted, install
from enginekiln.steps.wheelhouse import require_needs

UNPATCHED_SUFFIX = ".unpatched"  # Of the environment that `test` compares a build with.


def build_digest(all_series: list[Series]) -> str:
    """Hash what a user changes between two builds: locks, modules and patches."""
    spec = all_series[0].spec
    patches = [(each.package, patch_set(each.patches)) for each in all_series if each.patches]
    pins = [pin.sha256 for pin in (*spec.release.pins, *(spec.lane.pins if spec.lane else ()))]
    modules = [sorted(each.modules) for each in (spec.lane, spec.recipe) if each]
    pins += map(repr, read_recordings(spec.recipe) if spec.recipe else ())
    return hashlib.sha256(repr((patches, pins, modules)).encode()).hexdigest()[:16]


def shared_environment(
    all_series: list[Series], archs: Archs, suffix: str = ""
) -> AbstractContextManager[Environment]:
    """Reserve our environment for a build. Other commands with the same build use it too."""
    spec = all_series[0].spec
    build = build_digest(all_series), archs, spec.compiling, code_digest()
    return reserved_environment(spec.name + suffix, repr(build))


def contents_of(graph: Graph, archs: Archs) -> Contents:
    """Describe the wheels of the graph's bundle, without building them."""
    lane, runner = graph.runtime.lane, graph.runner
    if lane.cpu != host.cpu():
        raise InputError(
            f"this build is for {lane.cpu}, and this machine is {host.cpu()}. Take a bundle there."
        )
    files: dict[Wanted, Pin | Output] = {}
    for _, value in graph.bundle(archs).values():
        if isinstance(value, Pin):
            files[Wanted(value, value.sha256, is_built=False)] = value
        elif isinstance(value, Output) and value.file.endswith(".whl"):
            key = f"{value.step.key}.{code_digest()[:16]}"
            files[Wanted(Pin.of_wheel(value.file), key, is_built=True)] = value

    def get(wanted: Sequence[Wanted]) -> list[Path]:
        # The engine is first, because a patch that does not fit is the usual fault.
        for wheel in sorted(wanted, key=lambda wheel: wheel.pin.name != graph.engine.name):
            if wheel.is_built:
                require_needs(runner.path(files[wheel]), lane)
        runner.download([wheel.pin for wheel in wanted if not wheel.is_built])
        return [runner.path(files[wheel]) for wheel in wanted]

    spec = graph.engine.spec
    name = spec.name if spec.lane else ""
    return Contents(lane.python, list(files), get, name, build_digest(graph.all_series))


def install_build(
    all_series: list[Series],
    archs: Archs,
    environment: Environment,
    before_changing: Callable[[], object] = bool,
) -> Changes:
    """Make an environment hold a lane's or recipe's build. The first series is the engine's.

    For a folder, give `Environment(folder, pinned_tools())`. For the environment that `serve`
    uses, give what `reserved_environment(spec.name)` yields.
    """
    with local_runner() as runner:
        return install(contents_of(Graph(all_series, runner), archs), environment, before_changing)
