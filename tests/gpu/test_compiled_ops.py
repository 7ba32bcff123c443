"""On a GPU, the compiled extensions against upstream's."""

from compiled_extensions import run_samples
from support.compiled import compiled_wheel, differing_samples
from support.runfiles import runfile


def test_a_sample_of_each_extension_gives_upstreams_bits():
    ours, upstream = run_samples(compiled_wheel()), run_samples(runfile("VLLM_UPSTREAM"))
    assert differing_samples(ours, upstream) == []
