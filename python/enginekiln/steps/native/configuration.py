"""The result of configuring an engine with CMake: what it compiles, and with which options."""

import json
from typing import NamedTuple

# What a patch may link an extension with, by CMake's names.
LIBRARIES = {f"CUDA::{name}": name for name in ("cublas", "cublasLt", "cudart", "nvrtc")}
LIBRARIES |= {"CUDA::cuda_driver": "cuda"} | {name: name for name in ("cublas", "cublasLt")}


class CompileCommand(NamedTuple):
    """How one source file is compiled."""

    source: str
    options: list[str]
    includes: list[str]  # Folders of the source tree, or of CUTLASS as /cutlass/...
    gpu_code: list[str]  # Such as sm_90a and compute_80.


class Configuration(NamedTuple):
    """The compile commands of each extension module, and what else they depend on."""

    extensions: dict[str, list[CompileCommand]]
    generated: dict[str, str]  # What the build's own scripts wrote, by path.
    cutlass: str  # The revision that the build asks for.
    linked: dict[str, list[str]]  # Each extension's libraries and linker options.
    installed: dict[str, str]  # Each extension's path in the wheel, without a suffix, if it says.
    fetched: dict[str, str]  # How each repository that is only downloaded is declared.
    external_flags: dict[str, list[str]]  # What each file that builds another repository inherits.
    unsupported_settings: dict[str, list[str]]  # By extension, as NAME=VALUE.

    def render(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Configuration":
        fields = json.loads(data)
        commands = {
            name: [CompileCommand(*command) for command in listed]
            for name, listed in fields["extensions"].items()
        }
        return cls(**fields | {"extensions": commands})
