"""Says how much memory to reserve for compiling one source of a JIT module."""

import re

# Each row has a pattern for `LIBRARY/SOURCE`, and the GiB to reserve. The first match counts.
_TABLE = (
    (r".*\.(cpp|cc)", 1),
    (r"sglang_prebuilt/(marlin|gptq|moe_wna16).*", 4),
    (r"sglang_prebuilt/.*", 2),
    (r".*/aot/(batch|single)_prefill[^/]*_sm90/.*", 4),
    (r".*/aot/(sampling|cascade|norm|page|rope|xqa_|batch_prefill|batch_decode).*", 2),
)
_UNMEASURED_GB = 8


def memory_gb(library: str, source: str) -> int:
    """Return the GiB to reserve for a source of a library."""
    text = f"{library}/{source}"
    return next((size for pattern, size in _TABLE if re.fullmatch(pattern, text)), _UNMEASURED_GB)
