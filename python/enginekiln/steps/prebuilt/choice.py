"""Which modules a lane gets for an architecture."""

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.engines import engine_named, find_engine, flashinfer
from enginekiln.engines.engine import Generators, Seed
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import ARCHITECTURES, Arch
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.target import DEFAULT_PYTHON, Target


class Modules(NamedTuple):
    """Those of one package."""

    default: tuple[str, ...]  # Left out of a release that does not have them.
    listed: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return sorted({*self.default, *self.listed})

    @property
    def suffix(self) -> str:
        """Ends a wheel's version, so that pip sees another list as another wheel."""
        return ".m" + hashlib.sha256(repr(self.names).encode()).hexdigest()[:8]


def generators_of(package: str) -> Generators:
    generators = find_engine(package).generators
    assert generators
    return generators


def _suits_our_toolchain(lane: Lane) -> bool:
    has_tools = all(map(lane.pin_of, (flashinfer.NAME, *flashinfer.TOOLS)))
    return bool(has_tools and lane.target.cuda and lane.target.toolchain)


def chosen_modules(lane: Lane, *archs: Arch) -> dict[str, Modules]:
    """By package. Several architectures get those of all, which Bazel can know beforehand."""
    if not _suits_our_toolchain(lane):
        if lane.modules:
            raise InputError(
                f"{lane.path} lists modules, which need a runtime with FlashInfer for the pinned "
                "toolchain's CUDA. Remove 'modules', or upgrade the lane."
            )
        return {}
    listed = {flashinfer.NAME: lane.modules} if lane.modules else {}
    engine, default = engine_named(lane.release.wheel.name), dict[str, tuple[str, ...]]()
    for arch in ARCHITECTURES if len(archs) > 1 else archs:
        for package, names in (engine.modules(arch) if engine else {}).items():
            default[package] = tuple(dict.fromkeys([*default.get(package, ()), *names]))
    return {
        name: Modules(default.get(name, ()), listed.get(name, ())) for name in {**default, **listed}
    }


def seed_of(lane: Lane) -> tuple[Seed, str] | None:
    """What the bundles get beforehand, if anything, and the name of its wheel."""
    release = lane.release
    seed = engine.seed if (engine := engine_named(release.wheel.name)) else None
    # Asking takes the runtime, on the pinned Python.
    if not seed or lane.python != DEFAULT_PYTHON or not _suits_our_toolchain(lane):
        return None
    return seed, f"{seed.wheel}-{release.version}-py3-none-any.whl"


def tool_pins(lane: Lane) -> list[Pin]:
    """The runtime's packages that generating and compiling the modules reads."""
    names = set[str]()
    for arch in ARCHITECTURES:
        for package, modules in chosen_modules(lane, arch).items():
            generators = generators_of(package)
            names.update(generators.tools, generators.tools_for_listed if modules.listed else ())
    # The lane's ninja may be for another CPU than the one that builds.
    return [pin for pin in lane.runtime if pin.name in names - {"ninja"}]


def own_wheel_name(package: str, version: str, target: Target) -> str:
    """Empty where the modules go into the package's wheel."""
    name = generators_of(package).wheel
    return name and f"{name}-{version}-py3-none-{target.wheel_platform}.whl"


def file_stem(name: str) -> str:
    """For a module's files. A lane's text never becomes a path or a label."""
    return (
        re.sub(r"\W", "", name, flags=re.A)[:40]
        + "."
        + hashlib.sha256(name.encode()).hexdigest()[:6]
    )


def _print_for_bazel(lane: Lane) -> None:
    """The tools' names, each package's rule for each architecture, and the bundles' own wheel."""
    rules: dict[str, dict[str, object]] = {}
    for label, archs in {**{str(a): (a,) for a in ARCHITECTURES}, "several": ARCHITECTURES}.items():
        for package, modules in chosen_modules(lane, *archs).items():
            assert lane.target.toolchain
            rules.setdefault(package, {})[label] = {
                "gcc": f"@enginekiln_{lane.target.toolchain.lock}//:all",
                "modules": json.dumps(modules),
                "stems": list(map(file_stem, modules.names)),
                "suffix": modules.suffix,
                "many_sources": generators_of(package).has_many_sources,
                "own_wheel": own_wheel_name(package, "{version}", lane.target),
            }
    seed = (found := seed_of(lane)) and [found[0].collector, found[0].installer, found[1]]
    print(json.dumps([[pin.name for pin in tool_pins(lane)], rules, seed]))


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _print_for_bazel(Lane.read(Path(sys.argv[1])))))
