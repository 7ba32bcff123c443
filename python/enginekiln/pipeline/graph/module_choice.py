"""Gathers the JIT modules to prebuild: the engine's defaults, the listed ones, and the recorded."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES, engine_named, flashinfer
from enginekiln.engines.engine import JitModules, WarmCache
from enginekiln.gpu.arch import ARCHITECTURES, Arch, Archs
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.recordings import recordings_for


class Wanted(NamedTuple):
    """Why a module is prebuilt."""

    archs: Archs = ()  # Those that load it.
    is_default: bool = False
    listed_at: str = ""  # The file that lists it by name. Any other module may be left out.


def package_of(module: str) -> str:
    """Return the name of the package that a module is for. Short names are FlashInfer's."""
    first = module.strip().partition(".")[0]
    found = (name for name, each in ENGINES.items() if each.jit and each.package == first)
    return next(found, flashinfer.NAME)


def _can_prebuild(lane: Lane) -> bool:
    """Say whether our toolchain can build modules for a lane's runtime."""
    tools = (flashinfer.NAME, "ninja", *flashinfer.GENERATOR_TOOLS, *flashinfer.HEADER_TOOLS)
    return bool(all(map(lane.pin_of, tools)) and lane.target.cuda and lane.target.toolchain)


def prebuild_steps(lane: Lane) -> tuple[JitModules | WarmCache, ...]:
    """Return the steps of the lane's engine, or none if our toolchain cannot build for the lane."""
    engine = engine_named(lane.release.wheel.name)
    return engine.prebuild if engine and _can_prebuild(lane) else ()


class ModuleChoice:
    """The modules of a lane, or of a recipe with its lane, for each of `archs`."""

    def __init__(self, lane: Lane, recipe: Recipe | None, archs: Archs = ARCHITECTURES) -> None:
        self.lane, self.archs = lane, archs
        engine = engine_named(lane.release.wheel.name)
        release = tuple(map(int, re.findall(r"\d+", lane.release.version)[:2]))
        # The members of each set, for each architecture.
        self.sets = {
            name: {arch: members(arch, release) for arch in archs}
            for name, members in (engine.module_sets if engine else {}).items()
        }
        # Each name, with the place that lists it.
        self._listed = dict.fromkeys(lane.modules, str(lane.path))
        self._listed.update(recipe.modules if recipe else {})
        self._modules: dict[str, dict[str, Wanted]] = defaultdict(dict)
        for step in (each for each in prebuild_steps(lane) if isinstance(each, JitModules)):
            for arch in archs:
                for name in step.names(arch):
                    self._add(step.package, name, Wanted((arch,), is_default=True))
        for name, where in self._listed.items():
            self._add_listed(name, where)
        for each in recordings_for(recipe, lane.cpu, archs) if recipe else ():
            recorded = tuple(arch for arch in archs if str(arch) == each.arch)
            for name in filter(self._has_package_of, each.modules):
                self._add(package_of(name), name, Wanted(recorded))

    @property
    def packages(self) -> list[str]:
        """The packages that get modules on some architecture."""
        return list(self._modules)

    def wanted(self, package: str, archs: Archs) -> dict[str, Wanted]:
        """Return a package's modules that one of the architectures loads, the defaults first."""
        modules = sorted(self._modules[package].items(), key=lambda m: (not m[1].is_default, m[0]))
        return {name: each for name, each in modules if set(each.archs) & set(archs)}

    def refusals(self, arch: Arch) -> Iterator[str]:
        """Report each listed set whose models cannot run on an architecture."""
        for name, where in self._listed.items():
            if name in self.sets and self.sets[name][arch] is None:
                able = " ".join(str(a) for a in self.archs if self.sets[name][a] is not None)
                yield (
                    f"{where}: {self.lane.release.wheel.name} cannot run {name} models on {arch}. "
                    f"Build for one of: {able}"
                )

    def _has_package_of(self, module: str) -> bool:
        package = package_of(module)
        return _can_prebuild(self.lane) and package in (flashinfer.NAME, *self._modules)

    def _add_listed(self, name: str, where: str) -> None:
        if not _can_prebuild(self.lane):
            raise InputError(
                f"{where} lists modules, which need a runtime with FlashInfer for the pinned "
                "toolchain's CUDA. Remove 'modules', or upgrade the lane."
            )
        if name in self.sets:
            for arch in self.archs:
                for member in self.sets[name][arch] or ():
                    self._add(package_of(member), member, Wanted((arch,)))
        elif self._has_package_of(name):
            self._add(package_of(name), name, Wanted(self.archs, listed_at=where))
        else:
            raise InputError(
                f"{where}: the module {name!r} is for {package_of(name)}, which the lane "
                f"{self.lane.name} does not have. Remove it."
            )

    def _add(self, package: str, name: str, more: Wanted) -> None:
        known = self._modules[package].get(name, Wanted())
        self._modules[package][name] = Wanted(
            tuple(sorted({*known.archs, *more.archs})),
            known.is_default or more.is_default,
            known.listed_at or more.listed_at,
        )
