"""The packages that enginekiln patches: one module for each."""

from typing import TYPE_CHECKING

from enginekiln.base import plugins
from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Engine
from enginekiln.fetch.pin import canonical_name

if TYPE_CHECKING:  # Bazel's repository rules import this, and have no compressor.
    from enginekiln.wheels.wheel import Wheel

# Those that serve come before their companions.
_MODULES = ("vllm", "sglang", "sglang_kernel", "flashinfer")

ENGINES: dict[str, Engine] = plugins.load(__name__, _MODULES, "ENGINE")


def engine_named(name: str) -> Engine | None:
    name = canonical_name(name)
    return next((e for e in ENGINES.values() if name in (e.name, *e.aliases)), None)


def find_engine(name: str) -> Engine:
    if engine := engine_named(name):
        return engine
    raise InputError(f"{canonical_name(name)} is not an engine. Choose one of: {' '.join(ENGINES)}")


def package_name(name: str) -> str:
    """As a lock has it, for an engine's alias too."""
    return engine.name if (engine := engine_named(name)) else canonical_name(name)


def engine_of(wheel: "Wheel") -> Engine:
    if engine := engine_named(wheel.name.distribution):
        return engine
    from enginekiln.engines.plain import plain_package  # noqa: PLC0415 - as above

    return plain_package(wheel)
