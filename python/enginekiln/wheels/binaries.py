"""Reads what a wheel's libraries load, and which vendor's GPUs they are for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from enginekiln.gpu.arch import BACKENDS, backend_named_in
from enginekiln.gpu.backend import Backend
from enginekiln.gpu.elf import dynamic_needs, is_library
from enginekiln.wheels.wheel import Wheel


def _smallest_first(wheel: Wheel) -> list[str]:
    return sorted(filter(is_library, wheel.names), key=lambda name: wheel.member(name).size)


def backend_of_wheel(wheel: Wheel) -> Backend | None:
    """Return the backend that a wheel's version names, or else the one that it has GPU code for."""
    libraries = _smallest_first(wheel)
    # Python that requires nothing runs with any vendor's GPUs, whatever its version says.
    is_tied = libraries or wheel.header_values("METADATA", "Requires-Dist")
    if is_tied and (named := backend_named_in(wheel.name.version)):
        return named
    for name in libraries:
        data, source = wheel.read(name), f"{name} in {wheel.path.name}"
        if found := next((b for b in BACKENDS.values() if b.containers(data, source)), None):
            return found
    return None


def linked_libraries(path: Path) -> Iterator[str]:
    """Yield their names. Small libraries are read first, so that a search can stop early."""
    with Wheel(path) as wheel:
        for name in _smallest_first(wheel):
            with suppress(ValueError):
                yield from dynamic_needs(wheel.read(name)).libraries
