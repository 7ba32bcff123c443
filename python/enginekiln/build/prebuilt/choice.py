"""Which modules a lane gets for an architecture."""

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import ARCHITECTURES, Arch
from enginekiln.lanes.lane import DEFAULT_PYTHON, Lane

FLASHINFER, SGLANG = "flashinfer-python", "sglang"
# Without these, a lane's FlashInfer is too old, or for another CUDA than our toolchain's.
_TOOLS = (
    "apache-tvm-ffi",
    "filelock",
    "jinja2",
    "markupsafe",
    "ninja",
    "nvidia-curand",
    "packaging",
)
_FOR_LISTED_MODULES = ("nvidia-cublas", "nvidia-cuda-nvrtc")
TOOLCHAIN_CUDA = "13.0"

_HEAD_SIZES = (64, 128)
_ATTENTION = (
    *(f"batch_{phase}_bf16_{size}" for phase in ("prefill", "decode") for size in _HEAD_SIZES),
    "cascade",
)
# On these, SGLang's default attention is FlashAttention 3 or TensorRT-LLM's, and not FlashInfer's.
_SGLANG_OWN_ATTENTION = (9, 10)
# KV heads times their size, for the common models and their tensor-parallel shares.
_CACHE_ROWS = (64, 128, 192, 256, 320, 512, 1024, 2048, 4096)
_SGLANG_KERNELS = (
    "activation_bf16",
    "clamp_position_i64",
    "clamp_position_i32",
    *(f"{kind}_bf16_{size}" for kind in ("rope", "qknorm") for size in _HEAD_SIZES),
    *(f"kvcache_bf16_{row}" for row in _CACHE_ROWS),
)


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


def _suits_our_toolchain(lane: Lane) -> bool:
    runtime = lane.pin_of("nvidia-cuda-runtime")
    has_tools = all(map(lane.pin_of, (FLASHINFER, *_TOOLS)))
    return bool(has_tools and runtime and runtime.version[:3] == TOOLCHAIN_CUDA[:3])


def chosen_modules(lane: Lane, arch: Arch) -> dict[str, Modules]:
    """By package."""
    if not _suits_our_toolchain(lane):
        if lane.modules:
            raise InputError(
                f"{lane.path} lists modules, which need a runtime with FlashInfer for CUDA 13. "
                "Remove 'modules', or upgrade the lane."
            )
        return {}
    if lane.release.wheel.name != SGLANG:
        return {FLASHINFER: Modules(("sampling",), lane.modules)}
    attention = () if arch.major in _SGLANG_OWN_ATTENTION else _ATTENTION
    return {
        FLASHINFER: Modules(("sampling", *attention), lane.modules),
        SGLANG: Modules(_SGLANG_KERNELS),
    }


def model_infos_wheel(lane: Lane) -> str | None:
    """The name of the wheel with vLLM's answers about its models, if the bundles have one."""
    engine = lane.release.wheel
    # Asking takes the runtime, on the pinned Python.
    if engine.name != "vllm" or lane.python != DEFAULT_PYTHON or not _suits_our_toolchain(lane):
        return None
    return f"vllm_prebuilt-{engine.version}-py3-none-any.whl"


def tool_pins(lane: Lane) -> list[Pin]:
    """The runtime's packages that generating and compiling the modules reads."""
    names = (*_TOOLS, *(_FOR_LISTED_MODULES if lane.modules else ()))
    return [pin for pin in lane.runtime if pin.name in names]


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
    for arch in ARCHITECTURES:
        for package, modules in chosen_modules(lane, arch).items():
            rules.setdefault(package, {})[str(arch)] = {
                "modules": json.dumps(modules),
                "stems": list(map(file_stem, modules.names)),
                "suffix": modules.suffix,
            }
    print(
        json.dumps([[pin.name for pin in tool_pins(lane) if rules], rules, model_infos_wheel(lane)])
    )


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: _print_for_bazel(Lane.read(Path(sys.argv[1])))))
