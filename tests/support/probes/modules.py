"""Asks the installed packages, on the real torch, for their modules. Prints the files loaded."""

import ctypes
import importlib
import json
import sys
from pathlib import Path

import torch

engine, driver = sys.argv[1:]
importlib.import_module(engine)
ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)

sampling = importlib.import_module("flashinfer.jit.sampling").gen_sampling_module()
assert sampling.build_and_load().top_k_top_p_sampling_from_probs
if engine == "sglang":
    from sglang.kernels.jit.utils import override_jit_cuda_arch
    from sglang.kernels.ops.activation.activation import activation_module
    from sglang.kernels.ops.attention.rope import _jit_fused_rope_module
    from sglang.kernels.ops.kvcache.kvcache import can_use_store_cache

    with override_jit_cuda_arch(9, 0):
        assert activation_module(torch.bfloat16).run_activation
        assert _jit_fused_rope_module(True, 128, torch.bfloat16, torch.bfloat16).run_rope
        can_use_store_cache(2048)
mapped = {Path(row.split()[-1]) for row in Path("/proc/self/maps").read_text().splitlines()}
ours = (path for path in mapped if {"aot", "sglang_prebuilt"} & set(path.parts))
print(json.dumps(sorted(path.name for path in ours)))
