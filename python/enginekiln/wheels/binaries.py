"""Lists the shared libraries that a wheel's own libraries load."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from enginekiln.gpu.elf import dynamic_needs, is_library
from enginekiln.wheels.wheel import Wheel


def linked_libraries(path: Path) -> Iterator[str]:
    """Yield their names. Small libraries are read first, so that a search can stop early."""
    with Wheel(path) as wheel:
        for name in sorted(filter(is_library, wheel.names), key=lambda n: wheel.member(n).size):
            with suppress(ValueError):
                yield from dynamic_needs(wheel.read(name)).libraries
