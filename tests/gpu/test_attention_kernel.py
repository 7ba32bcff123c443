import pytest
import torch
from support.yue2 import RMS_EPS, randn, relative_error

from yue2_kernels import decode_kernel, reference


@pytest.mark.parametrize(
    "lengths", [[0], [1], [31], [513], [1600, 7], [24575], [4000, 24575], [5, 6, 700]], ids=str
)
def test_attention_against_float64(lengths):
    rows, positions = len(lengths), torch.tensor(lengths, device="cuda")
    caches = randn(2, rows, max(lengths) + 1, 8, 128)
    for row, length in enumerate(lengths):
        caches[:, row, length:] = torch.nan
    expected_caches, theta = caches.clone(), torch.randn(rows, 1, 64, device="cuda")
    operands = (
        randn(rows, 1, 4096),
        3 * randn(128),
        randn(128),
        theta.cos(),
        theta.sin(),
        positions,
    )
    q = reference.qkv_decode(*operands, *expected_caches, 16, RMS_EPS)

    scratch = decode_kernel().attention_scratch(caches[0])
    out = decode_kernel().attend(*operands, *caches, 16, RMS_EPS, scratch)
    assert torch.equal(decode_kernel().attend(*operands, *caches, 16, RMS_EPS, scratch), out)
    torch.testing.assert_close(caches, expected_caches, rtol=0, atol=0, equal_nan=True)
    for row, length in enumerate(lengths):
        keys, values = expected_caches[:, row, : length + 1].double()
        scores = torch.einsum("hgd,thd->hgt", q[row, 0].double().view(8, 2, 128), keys) / 128**0.5
        expected = torch.einsum("hgt,thd->hgd", scores.softmax(-1), values)
        # Only the result's rounding to BF16 is visible.
        assert relative_error(out[row, 0], expected.flatten()) < 2**-8
