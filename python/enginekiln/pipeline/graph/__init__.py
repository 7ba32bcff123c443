"""The build graph: which packages are built, by which steps, and under which versions.

The command line runs these steps, and Bazel's repository rules write them out as targets. Neither
decides anything itself, so both give the same bytes.

    release ─► apply patches ─► compile and link ─┐
       └─────► prune ─────────────────────────────┴─► wheel ─► wheelhouse, bundle or image
"""

# Building a wheel must not pay for importing the rest.
# ruff: noqa: PLC0415

from functools import cached_property
from typing import TYPE_CHECKING

from enginekiln.gpu.arch import Archs
from enginekiln.pipeline.graph.package import Package
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Step

if TYPE_CHECKING:
    from enginekiln.pipeline.graph.runtime import Runtime


class Graph:
    """Gives the last step of each product. The first series is the engine's.

    Some steps depend on what earlier ones find, such as the sources that a patch reaches. The
    runner runs those earlier steps while the graph is made.
    """

    def __init__(self, all_series: list[Series], runner: Runner, base: str | None = None) -> None:
        all_series[0].spec.target.require_supported_python()
        self.all_series, self.runner, self.base = all_series, runner, base
        self.engine = Package(all_series[0], runner)

    @cached_property
    def runtime(self) -> "Runtime":
        """The engine's whole runtime."""
        from enginekiln.pipeline.graph.runtime import Runtime

        return Runtime(self.engine, self.all_series[1:])

    def wheel(self, archs: Archs) -> Step:
        """Return the step that writes the engine's patched wheel."""
        return self.engine.wheel(archs)

    def wheelhouse(self, archs: Archs) -> Step:
        """Return the step that writes a folder with the wheels that we build, and a lock."""
        return self.runtime.wheelhouse(archs)

    def bundle(self, archs: Archs) -> Step:
        """Return the step that writes a folder with every wheel of the runtime."""
        return self.runtime.bundle(archs)

    def upstream_tests(self) -> Step:
        """Return the step that gathers upstream's tests for the engine's patched files."""
        from enginekiln.pipeline.graph.comparison import upstream_tests

        return upstream_tests(self)

    def comparison(self, archs: Archs) -> Step:
        """Return the step that writes all that Bazel's test of the patches needs."""
        from enginekiln.pipeline.graph.comparison import comparison

        return comparison(self, archs)

    def variables(self, archs: Archs) -> Step:
        """Return the step that writes the server's variables. They are the same for all `archs`."""
        from enginekiln.pipeline.graph.variables import variables

        return variables(self)

    def image(self, archs: Archs) -> Step:
        """Return the step that writes an OCI layout."""
        from enginekiln.pipeline.graph.image import image

        return image(self, archs)
