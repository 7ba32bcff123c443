"""Says how much memory to reserve for compiling one source of a JIT module.

The peaks, and how they were measured, are in docs/modules.md. Each size needs an entry in
rules/private/memory.bzl.
"""

import re

# Each row has a pattern for the start of the library's name, one for the end of the source's path,
# and the GiB to reserve. The first row that matches counts.
_TABLE = (
    ("", r"\.cpp|\.cc", 1),
    ("", r"/fp8_blockscale_gemm\.cu", 6),
    ("fp8_blockscale_gemm_90", "", 2),
    (r"(batch|single)_prefill.*_sm90$|(fp4_|fp8_|mxfp8_)?gemm", "", 8),
    ("batch_prefill|batch_decode|xqa_input|sampling|cascade|norm|page|rope|quantization", "", 2),
    ("(silu|gelu|gelu_tanh)_and_mul", "", 2),
    # SGLang's.
    ("activation|clamp_position|kvcache|qknorm", "", 2),
    ("", r"^generated/\w+/cuda\.cu", 4),
)
# For the fused MoE, and for whatever is unknown.
_LARGEST_GB = 12


def memory_gb(library: str, source: str) -> int:
    """Return the GiB to reserve for a source. `library` is a name such as `fused_moe_120`."""
    for name, path, size in _TABLE:
        if re.match(name, library) and re.search(f"({path})$", source):
            return size
    return _LARGEST_GB
