import pytest
import torch
from support.yue2 import RMS_EPS, awkward_rows, randn

from yue2_kernels import kernel, reference

ROWS = range(1, 9)


def angles(rows):
    theta = torch.rand(rows, 1, 64, device="cuda") * 20000
    return theta.cos(), theta.sin()


def assert_same_norms(found, expected):
    """The order of the sum can move bf(r) by one step, which happens to few rows, if any."""
    rows = (found != expected).flatten(0, -2).any(-1)
    assert rows.sum() <= 1
    assert (found.float() - expected.float()).norm() <= 2**-6 * expected.float().norm()


@pytest.mark.parametrize("width", [128, 2048])
@pytest.mark.parametrize("rows", [*ROWS, 17, 32])
def test_rmsnorm(rows, width):
    x, h, gamma = awkward_rows(rows, width), randn(rows, width), randn(width)
    assert_same_norms(kernel().rmsnorm(x, gamma, RMS_EPS), reference.rmsnorm(x, gamma, RMS_EPS))
    assert_same_norms(
        kernel().rmsnorm(x, gamma, RMS_EPS, h), reference.rmsnorm(x + h, gamma, RMS_EPS)
    )


@pytest.mark.parametrize("rows", ROWS)
def test_norm_and_rope_of_a_slice_of_qkv(rows):
    k = awkward_rows(rows, 4096).view(rows, 1, 32, 128)[:, :, 16:24]
    gamma, (cos, sin) = randn(128), (t[:, :, None] for t in angles(rows))
    assert_same_norms(kernel().rmsnorm(k, gamma, RMS_EPS), reference.rmsnorm(k, gamma, RMS_EPS))
    assert torch.equal(kernel().rope(k, cos, sin), reference.rope(k, cos, sin))


@pytest.mark.parametrize("rows", ROWS)
def test_swiglu(rows):
    gu = awkward_rows(rows, 12288)[:, None]
    assert torch.equal(kernel().swiglu(gu), reference.swiglu(gu))


@pytest.mark.parametrize("rows", ROWS)
def test_qkv_decode_writes_one_slot_up_to_the_last(rows):
    positions = torch.tensor([36, 0, 5, 36, 1, 2, 3, 35][:rows], device="cuda")
    operands = (awkward_rows(rows, 4096)[:, None], randn(128), randn(128), *angles(rows), positions)
    caches = randn(2, rows, 37, 8, 128)
    expected = caches.clone()
    q = kernel().qkv_decode(*operands, *caches, 16, RMS_EPS)
    assert_same_norms(q, reference.qkv_decode(*operands, *expected, 16, RMS_EPS))
    assert_same_norms(caches[0], expected[0])
    assert torch.equal(caches[1], expected[1])


def test_qkv_decode_stores_nothing_outside_the_cache():
    caches = randn(2, 2, 4, 8, 128)
    before, positions = caches.clone(), torch.tensor([4, -1], device="cuda")
    kernel().qkv_decode(
        randn(2, 1, 4096), randn(128), randn(128), *angles(2), positions, *caches, 16, RMS_EPS
    )
    assert torch.equal(caches, before)
