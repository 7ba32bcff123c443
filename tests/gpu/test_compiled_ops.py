"""On a GPU, the compiled extensions against upstream's."""

import os

from compiled_extensions import run_samples
from support.compiled import compiled_wheel
from support.runfiles import runfile


def test_a_sample_of_each_extension_gives_upstreams_bits():
    ours, upstream = run_samples(compiled_wheel()), run_samples(runfile("VLLM_UPSTREAM"))
    missing = {name for name, result in upstream.items() if "error" in result}
    # Machete is Hopper's, FP8 needs Ada, and Blackwell has no INT8 product.
    allowed = () if os.environ["GPU_ARCH"] == "sm90" else ("machete_mm", "mm fp8", "mm int8")
    assert not [name for name in missing if not name.endswith(allowed)], upstream
    digests = [{name: r.get("digest") for name, r in side.items()} for side in (ours, upstream)]
    assert digests[0] == digests[1]
