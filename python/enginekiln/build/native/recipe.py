"""What upstream's build compiles, and with which options."""

import json
from typing import NamedTuple


class Unit(NamedTuple):
    """One source file."""

    source: str
    options: list[str]
    includes: list[str]  # Folders of the source tree, or of CUTLASS as /cutlass/...
    gpu_code: list[str]  # Such as sm_90a and compute_80.


class Recipe(NamedTuple):
    extensions: dict[str, list[Unit]]
    generated: dict[str, str]  # What the build's own scripts wrote, by path.
    cutlass: str

    def render(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Recipe":
        extensions, generated, cutlass = json.loads(data)
        units = {name: [Unit(*unit) for unit in listed] for name, listed in extensions.items()}
        return cls(units, generated, cutlass)
