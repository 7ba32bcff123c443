"""The packages that enginekiln patches: one module for each."""

from enginekiln.base import registry
from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Engine
from enginekiln.fetch.pin import canonical_name

# Those that serve come before their companions.
_MODULES = ("vllm", "sglang", "sglang_kernel", "flashinfer")

ENGINES: dict[str, Engine] = registry.members(__name__, _MODULES, "ENGINE")


def engine_named(name: str) -> Engine | None:
    name = canonical_name(name)
    return next((e for e in ENGINES.values() if name in (e.name, *e.aliases)), None)


def find_engine(name: str) -> Engine:
    if engine := engine_named(name):
        return engine
    raise InputError(f"{canonical_name(name)} is not an engine. Choose one of: {' '.join(ENGINES)}")
