"""What upstream's build compiles, and with which options."""

import json
from typing import NamedTuple

# What a patch may link an extension with, by CMake's names.
LIBRARIES = {f"CUDA::{name}": name for name in ("cublas", "cublasLt", "cudart", "nvrtc")}
LIBRARIES |= {"CUDA::cuda_driver": "cuda"}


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
    linked: dict[str, list[str]]  # Each extension's libraries and linker options.

    def render(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Recipe":
        extensions, *rest = json.loads(data)
        units = {name: [Unit(*unit) for unit in listed] for name, listed in extensions.items()}
        return cls(units, *rest)
