"""Describes sglang-kernel, the package that holds SGLang's compiled kernels."""

from enginekiln.engines import sglang
from enginekiln.engines.engine import CMAKE, Engine
from enginekiln.engines.external import OF_SGLANG_KERNEL

_FOLDERS = ("sgl-kernel/", "python/sglang/kernels/aot/")  # Up to 0.4.5, and since.
ENGINE = Engine(
    "sglang-kernel",
    "sgl_kernel",
    repository=sglang.ENGINE.repository,
    folders=_FOLDERS,
    moved=(
        *((f"{folder}python/sgl_kernel/", "sgl_kernel/") for folder in (*_FOLDERS, "")),
        *((folder, "") for folder in _FOLDERS),
    ),
    native=CMAKE,
    other_devices=("csrc/cpu/", "csrc/metal/", "csrc/musa/"),
    compiles=True,
    is_stripped=True,
    externals=OF_SGLANG_KERNEL,
)
