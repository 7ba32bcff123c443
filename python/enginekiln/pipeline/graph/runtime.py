"""Chooses which packages of a lane's runtime we build, and gathers them in a bundle."""

import json
from functools import cache, cached_property, partial

from enginekiln.base.errors import UsageError
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import Archs, with_usual
from enginekiln.lanes.releases import derived_folder
from enginekiln.lanes.specs import Spec
from enginekiln.pipeline.graph.kernel_caches import kernel_cache_wheels
from enginekiln.pipeline.graph.module_choice import ModuleChoice
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.graph.prebuild import (
    warm_cache_wheels,
    wheels_with_modules,
)
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Argument, Cache, Output, Step
from enginekiln.steps.shared_files import DROPPED
from enginekiln.steps.wheelhouse import require_wheels

_CACHE = Cache(lambda key: derived_folder() / key)


def require_whole_lane(spec: Spec) -> None:
    """Refuse a SPEC that names one package of a lane, such as `vllm/flashinfer`."""
    if spec.lane and not spec.is_whole_lane:
        raise UsageError(f"a bundle or an image holds a whole lane. Name {spec.lane.name} alone.")


def _without(pin: Pin, members: list[str]) -> Output:
    """Return a copy of a pinned wheel that lacks some members."""
    return Step(
        step_name(pin.name, (), "drop_shared"),
        "shared_files.drop_files",
        {"wheel": pin, "members": members},
        f"Copying {pin.file} without the files that another wheel replaces",
        [pin.file],
        _CACHE,
    ).output


class Runtime:
    """An engine with all that it needs. `companions` are the series of its other packages."""

    def __init__(self, engine: Package, companions: list[Series]) -> None:
        require_whole_lane(engine.spec)
        self.lane = lane = lock_of(engine.spec, engine.patches)
        lane.require_one_cpu()
        lane.require_one_vendor()
        lane.require_gpu_torch(engine.runner.path)
        self.name, self.recipe = engine.spec.name, engine.spec.recipe
        runner, compiling = engine.runner, engine.spec.compiling
        if not engine.spec.lane:
            spec = engine.spec._replace(lane=lane, target=lane.target)
            engine = Package(Series(spec, engine.patches), runner)
        # The packages that we build, from the engine on. The others are taken as they are.
        self.packages = [engine]
        patches = {series.package: series.patches for series in companions}
        self._modules = cache(partial(ModuleChoice, lane, self.recipe))
        names = {*lane.pruned, *lane.loosened, *patches, *self._modules(lane.target.archs).packages}
        for series in companions:
            lane = lane.with_sources_of(series.spec.release)
        for name in sorted(names - {engine.name}):
            spec = Spec(lane.release_of(name), lane.target, lane, compiling=compiling)
            spec = spec._replace(recipe=self.recipe)
            self.packages.append(Package(Series(spec, patches.get(name, [])), runner))

    @cached_property
    def unchanged(self) -> dict[Pin, Pin | Output]:
        """The packages that we do not build: each one's pin, and the wheel to install for it.

        That is the pinned wheel itself, unless it must leave some of its files to another.
        """
        require_wheels(lane := self.lane)
        built = [package.name for package in self.packages]
        arguments: dict[str, Argument] = {
            "wheels": [lane.release.wheel, *lane.runtime],
            "built": built,
            "overridden": sorted(lane.packages),
            "target": lane.target,
        }
        message = "Looking for files that wheels share"
        choice = Step(
            "lane.owners", "shared_files.choose_owners", arguments, message, [DROPPED], _CACHE
        )
        dropped = json.loads(self.packages[0].runner.path(choice.output).read_bytes())
        pins = (pin for pin in lane.runtime if pin.name not in built)
        return {
            pin: _without(pin, dropped[pin.name]) if pin.name in dropped else pin for pin in pins
        }

    @cached_property
    def _collected(self) -> list[Output]:
        return warm_cache_wheels(self.lane, self.packages[0].runner)

    def warm_caches(self, archs: Archs) -> list[Output]:
        """Return the wheels with what the engine would work out or compile at its first start."""
        recorded = kernel_cache_wheels(self.recipe, self.lane.cpu, archs) if self.recipe else []
        return [*self._collected, *recorded]

    def wheels_of(self, package: Package, archs: Archs) -> list[Output]:
        """Return a package's wheel, and any separate wheel with its modules."""
        return wheels_with_modules(self._modules(with_usual(archs)), package, archs)

    def _built(self, archs: Archs) -> list[Output]:
        return [wheel for package in self.packages for wheel in self.wheels_of(package, archs)]

    def wheelhouse(self, archs: Archs) -> Step:
        """Return the step that writes the built wheels and a lock."""
        return Step(
            step_name("lane", archs, "wheelhouse"),
            "wheelhouse.write_wheelhouse",
            {"lane": self.lane, "wheels": self._built(archs)},
            f"Writing the wheelhouse of {self.name}",
        )

    def bundle(self, archs: Archs) -> Step:
        """Return the step that writes every wheel of the runtime and a lock."""
        # A copy has another hash than its pin, so it is listed with the wheels that we build.
        runtime = [pin for pin, wheel in self.unchanged.items() if wheel is pin]
        copies = [wheel for wheel in self.unchanged.values() if isinstance(wheel, Output)]
        wheels = [*copies, *self._built(archs), *self.warm_caches(archs)]
        return Step(
            step_name("lane", archs, "bundle"),
            "wheelhouse.write_bundle",
            {"lane": self.lane, "wheels": wheels, "runtime": runtime},
            f"Writing the bundle of {self.name}",
            placement="in place",
        )
