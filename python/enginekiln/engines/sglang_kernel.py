"""Describes sglang-kernel, the package that holds SGLang's compiled kernels."""

from enginekiln.engines.engine import CMAKE, Engine

ENGINE = Engine(
    "sglang-kernel",
    "sgl_kernel",
    moved=(("sgl-kernel/python/sgl_kernel/", "sgl_kernel/"),),
    native=("sgl-kernel/", "include/", *CMAKE),
    other_devices=("sgl-kernel/csrc/cpu/", "csrc/cpu/"),
)
