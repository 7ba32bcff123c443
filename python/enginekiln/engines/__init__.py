"""The packages that enginekiln knows how to patch, each described in a module of its own."""

from typing import TYPE_CHECKING

from enginekiln.base import plugins
from enginekiln.engines.engine import Engine, Jit
from enginekiln.fetch.pin import canonical_name

if TYPE_CHECKING:
    from enginekiln.wheels.wheel import Wheel

# The engines that serve come before their companions.
_MODULES = ("vllm", "sglang", "sglang_kernel", "flashinfer")

ENGINES: dict[str, Engine] = plugins.load(__name__, _MODULES, "ENGINE")


def engine_named(name: str) -> Engine | None:
    """Return the engine with this name or alias, or None."""
    name = canonical_name(name)
    return next((e for e in ENGINES.values() if name in (e.name, *e.aliases)), None)


def neighbour_of(engine: Engine, path: str) -> str | None:
    """Name the other package that a path of the engine's repository belongs to, if any."""
    sharing = [each for each in ENGINES.values() if each.repository == engine.repository]
    # One package's folder may be inside the other's.
    owners = [each for each in sharing if path.startswith(each.folders)]
    owners += [each for each in sharing if path.startswith(f"python/{each.package}/")]
    return owners[0].name if engine.repository and owners and owners[0] is not engine else None


def jit_of(name: str) -> Jit:
    """Return how the modules of a package that compiles at run time are prebuilt."""
    jit = ENGINES[name].jit
    assert jit
    return jit


def package_name(name: str) -> str:
    """Return a package's name as locks have it, which for an alias is its engine's name."""
    return engine.name if (engine := engine_named(name)) else canonical_name(name)


def holds_kernels(engine: Engine) -> bool:
    """Say whether a package is one of ours, or a build of one under another name."""
    return any(engine.package == each.package for each in ENGINES.values())


def engine_of(wheel: "Wheel") -> Engine:
    """Return a wheel's engine, or a description made from its files if it is none of ours."""
    if engine := engine_named(wheel.name.distribution):
        return engine
    from enginekiln.engines.plain import plain_package  # noqa: PLC0415 - it imports this module

    return plain_package(wheel)
