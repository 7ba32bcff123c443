"""The kernels that fill and read the paged cache, and the one that rounds weights to 4 bits."""

import random

import pytest
import torch
from support.yue2 import randn, relative_error

from yue2_kernels import decode_kernel, reference
from yue2_kernels.formats import rotated
from yue2_kernels.formats.kv_cache import PagedCache


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_cache_gives_back_any_start_of_what_it_took(int8, seed):
    pick = random.Random(seed)
    length = pick.randint(1, 130)
    cache, given = PagedCache(2, 2, length, "cuda", int8), randn(2, length, 8, 128)
    given[1, -1] = 0
    cache.write(1, 0, *given)
    found = randn(2, pick.randint(1, length), 8, 128)
    cache.read(1, 0, *found)
    assert relative_error(found, given[:, : found.shape[1]]) <= (0.008 if int8 else 0)
    assert not cache.pages[1].any()
    assert not cache.pages[:, 0].any()
    with pytest.raises(RuntimeError, match="pages must have shape"):
        cache.write(0, 0, *randn(2, cache.capacity + 1, 8, 128))


def test_an_outlier_does_not_drown_the_rest_of_an_int8_key():
    cache, (keys, values) = PagedCache(1, 1, 16, "cuda", True), randn(2, 16, 8, 128)
    keys[..., 5] = 100
    cache.write(0, 0, keys, values)
    cache.read(0, 0, found := torch.empty_like(keys), values)
    # Steps of 100 / 127 would leave 23%.
    assert relative_error(found[..., 6:], keys[..., 6:]) < 0.05


def test_round_group_is_the_references():
    values, steps = torch.randn(3, 37, 128), 0.3 + torch.rand(3, 37) / 10
    feedback = torch.eye(128) + torch.randn(128, 128).triu(1) / 10
    expected_codes, expected_errors = reference.round_group(values, steps, feedback)
    codes, errors = decode_kernel().round_group(values.cuda(), steps.cuda(), feedback.cuda())
    # A value on the edge between two levels may go either way, and takes its row along.
    same = (codes.cpu() == expected_codes).all(-1)
    assert same.float().mean() > 0.95
    torch.testing.assert_close(errors.cpu()[same], expected_errors[same], atol=1e-5, rtol=0)


def test_calibrated_rounding_is_as_good_as_on_the_cpu():
    weight = torch.randn(64, 384)
    x = torch.randn(2000, 384) * torch.logspace(0, -2, 384) @ torch.randn(384, 384)
    on_cpu, on_gpu = (
        rotated.quantize_int4(weight.to(device), (x.T @ x).to(device)).dequantized().float().cpu()
        for device in ("cpu", "cuda")
    )
    errors = [relative_error(x @ found.T, x @ weight.T) for found in (on_cpu, on_gpu)]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)
