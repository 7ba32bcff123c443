"""Describes vLLM: its layout, its server, and what it compiles or works out at start-up."""

import re
from collections.abc import Iterator

from enginekiln.engines import flashinfer, vllm_modules
from enginekiln.engines.engine import (
    CMAKE,
    Engine,
    JitModules,
    Launch,
    Recorded,
    Server,
    StartupCompile,
    WarmCache,
)

_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"


def _samples_with_flashinfer(launch: Launch) -> bool:
    if _SAMPLER in launch.variables:
        return launch.variables[_SAMPLER].strip() != "0"
    # Older releases do so only on request.
    return not re.search(rf"{_SAMPLER}:.*= (None|False)$", launch.text_of("envs.py"), re.M)


def _compiles_at_launch(launch: Launch) -> Iterator[StartupCompile]:
    if flashinfer.NAME in launch.packages:
        yield from [flashinfer.SAMPLING] if _samples_with_flashinfer(launch) else []
        yield from flashinfer.downloaded_attention(launch.arch)


ENGINE = Engine(
    "vllm",
    "vllm",
    serves=True,
    native=(*CMAKE, "rust/", "rust-toolchain.toml", "build_rust.sh"),
    other_devices=(
        *("csrc/cpu/", "cmake/cpu_extension.cmake"),
        *("csrc/rocm/", "csrc/quickreduce/", "cmake/hipify.py"),
    ),
    uses_sdist=True,
    compiles=True,
    requirements=tuple(
        f"requirements{joint}{name}.txt" for joint in "/-" for name in ("cuda", "common")
    ),
    tested_locks=("requirements/test/cuda.txt", "requirements/test.txt"),
    image_folders={"vllm/vllm-openai": "/vllm-workspace"},
    isolation="isolate_vllm({patch_set!r}, [gpu.arch for gpu in GPUS])",
    prebuild=(
        JitModules(flashinfer.NAME, lambda _arch: ("sampling",)),
        WarmCache("vllm_prebuilt", collector="model_infos", installer="vllm_warm_cache"),
    ),
    module_sets=vllm_modules.SETS,
    compiles_at_launch=_compiles_at_launch,
    recorded=Recorded(
        for_any_launch=r"flashinfer_autotune_cache/.*|modelinfos/[^.].*|.*/inductor_cache/.*",
        # The file of factors lists the launch's variables, and nothing reads it.
        for_this_launch=r"startup_plan/.*|torch_compile_cache/(?!.*cache_key_factors).*",
        # The engine's process need not import everything again, or profile the memory again.
        variables={"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ENABLE_STARTUP_PLAN": "1"},
    ),
    server=Server(("vllm", "serve"), 8000),
)
