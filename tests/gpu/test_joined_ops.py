"""Each patch of native/patches/vllm in effect, however the op is called."""

import pytest
import torch
from compiled_extensions import extract_libraries
from support.runfiles import runfile
from torch.nn import functional

ops = torch.ops._C
ROWS, WIDTH, GROUP = 9, 1024, 128


@pytest.fixture(scope="module", autouse=True)
def _loaded(tmp_path_factory):
    extract_libraries(runfile("VLLM_WHEEL"), folder := tmp_path_factory.mktemp("joined"))
    torch.ops.load_library(folder / "vllm/_C_stable_libtorch.abi3.so")


def gated(activation, x, shift=0):
    return activation(x[:, :WIDTH]) * (x[:, WIDTH:] + shift)


def as_int8(values, group):
    groups = values.unflatten(1, (-1, group))
    return (groups * 127 / groups.abs().amax(2, keepdim=True)).flatten(1)


def kernel_body(x):
    ops.silu_and_mul(out := x.new_empty(ROWS, WIDTH), x)
    return out


def launch_code(x):
    ops.gelu_and_mul(out := x.new_empty(ROWS, WIDTH), x)
    return out


def header_in_one_source(x):
    out, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(ROWS, 1)
    ops.rms_norm_dynamic_per_token_quant(out, x, x.new_ones(2 * WIDTH), scales, 1e-6, None, None)
    return out


def header_in_another(x):
    out, scales = x.new_empty(ROWS, WIDTH, dtype=torch.int8), x.new_empty(ROWS, WIDTH // GROUP)
    ops.silu_and_mul_per_block_quant(out, x.bfloat16(), scales, GROUP)
    return out


def new_op(x):
    ops.triple(out := torch.empty_like(x), x)
    return out


# What each gives with the patches, and the tolerance.
EXPECTED = {
    kernel_body: (lambda x: 2 * gated(functional.silu, x), 1e-5),
    launch_code: (lambda x: gated(functional.gelu, x, shift=1), 1e-5),
    header_in_one_source: (lambda x: -as_int8(x, 2 * WIDTH), 0.51),
    header_in_another: (
        lambda x: -as_int8(gated(functional.silu, x.bfloat16().float()), GROUP),
        0.51,
    ),
    new_op: (lambda x: 3 * x, 0),
}


def eagerly(op, x):
    return op(x)


def in_a_graph(op, x):
    given, graph = torch.ones_like(x), torch.cuda.CUDAGraph()
    op(given)
    with torch.cuda.graph(graph):
        out = op(given)
    given.copy_(x)
    graph.replay()
    return out


def compiled(op, x):
    return torch.compile(op, backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("call", [eagerly, in_a_graph, compiled])
@pytest.mark.parametrize("op", EXPECTED)
def test_the_patch_is_in_effect(op, call):
    reference, tolerance = EXPECTED[op]
    x = torch.randn(ROWS, 2 * WIDTH, device="cuda")
    torch.testing.assert_close(call(op, x).float(), reference(x), atol=tolerance, rtol=1e-5)
