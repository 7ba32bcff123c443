"""The ops that a series of native/patches does not change, recompiled or not."""

from compiled_extensions import run_samples
from support.compiled import differing_samples
from support.runfiles import runfile


def test_only_the_patched_op_differs_from_upstreams():
    ours, upstream = run_samples(runfile("VLLM_WHEEL")), run_samples(runfile("VLLM_UPSTREAM"))
    assert differing_samples(ours, upstream, absent=("paged_attention_v1",)) == ["silu_and_mul"]
