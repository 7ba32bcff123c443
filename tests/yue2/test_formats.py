"""The W4A8 weights and the paged cache, as bytes that the kernel and saved files rely on."""

import hashlib
import random

import pytest
import torch
import torch.nn.functional as F
from orbitquant.config import OrbitQuantConfig
from orbitquant.layers import OrbitQuantLinear
from support.yue2 import randn, relative_error

from yue2_kernels.formats import w4a8
from yue2_kernels.formats.byte_rows import FP8, ByteRows
from yue2_kernels.formats.kv_cache import PagedCache

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_rotation_is_a_hadamard_matrix_that_never_changes():
    rotation = w4a8.rotation(CPU)
    assert torch.equal(rotation.abs(), torch.ones(128, 128))
    assert torch.equal(rotation @ rotation.T, 128 * torch.eye(128))
    # Without its signs, a constant group would land in one value.
    assert (rotation @ torch.ones(128)).abs().max() < 48
    # Saved models have it folded in.
    digest = hashlib.sha256(rotation.to(torch.int8).numpy().tobytes()).hexdigest()
    assert digest[:16] == "9ca956bab6e67165"


@pytest.mark.parametrize("seed", range(8))
def test_a_tile_holds_each_code_and_scale_where_the_manual_says(seed):
    pick = random.Random(seed)
    rows, across = 16 * pick.randint(1, 3), pick.choice([1, 3])
    codes = torch.randint(-8, 8, (rows, 16 * across, 128), dtype=torch.int8)
    scales = randn(rows, 16 * across, device="cpu")
    tiles = w4a8.pack(codes, scales)
    assert all(map(torch.equal, w4a8.unpack(tiles, 2048 * across), (codes, scales)))
    for _ in range(50):
        row, group, column = (pick.randrange(size) for size in codes.shape)
        tile = tiles[row // 16 * across + group // 16]
        byte = tile[group % 16 * 1024 + row % 16 * 64 + column // 8 * 4 + column % 4].item()
        assert (byte & 15 if column & 4 else byte >> 4) == codes[row, group, column].item() % 16
        at = group % 16 * 16 + row % 8 * 2 + row % 16 // 8
        assert tile[16384:].view(torch.bfloat16)[at] == scales[row, group]


@pytest.mark.parametrize("outliers", ["none", "weights", "activations"])
def test_w4a8_is_closer_than_orbitquant(outliers):
    dense, x = torch.nn.Linear(2048, 256, bias=False).requires_grad_(False), torch.randn(64, 2048)
    if outliers != "none":
        (dense.weight if outliers == "weights" else x)[:, ::300] *= 40
    config = OrbitQuantConfig(runtime_mode="dequant_bf16", activation_kernel_backend="cpu")
    peer = OrbitQuantLinear.from_linear(dense, config=config, module_name="x")
    quantized = w4a8.quantize(dense.weight)
    ours = w4a8.product(x, *quantized)
    # The best 16 even levels leave 10.7% of a Gaussian.
    assert relative_error(ours, dense(x)) < min(0.107, relative_error(peer(x), dense(x)))
    assert relative_error(F.linear(x, w4a8.dequantize(*quantized).float()), ours) < 0.01


def test_a_group_of_zeros_stays_zero():
    weight = torch.randn(16, 256)
    weight[3, 128:] = 0
    found = w4a8.dequantize(*w4a8.quantize(weight))
    assert not found[3, 128:].any()
    assert relative_error(found, weight) < 0.107


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_cache_gives_back_any_start_of_what_it_took(int8, seed):
    pick = random.Random(seed)
    length = pick.randint(1, 130)
    cache, given = PagedCache(2, 2, length, CPU, int8), randn(2, length, 8, 128, device="cpu")
    given[1, -1] = 0
    cache.write(1, 0, *given)
    found = randn(2, pick.randint(1, length), 8, 128, device="cpu")
    cache.read(1, 0, *found)
    assert relative_error(found, given[:, : found.shape[1]]) <= (0.008 if int8 else 0)
    assert not cache.pages[1].any()
    assert not cache.pages[:, 0].any()


def test_an_outlier_does_not_drown_the_rest_of_an_int8_key():
    cache, (keys, values) = PagedCache(1, 1, 16, CPU, True), randn(2, 16, 8, 128, device="cpu")
    keys[..., 5] = 100
    cache.write(0, 0, keys, values)
    cache.read(0, 0, found := torch.empty_like(keys), values)
    # Steps of 100 / 127 would leave 23%.
    assert relative_error(found[..., 6:], keys[..., 6:]) < 0.04


@pytest.mark.parametrize(("kind", "error"), [(torch.int8, 0.01), (FP8, 0.03)])
def test_a_byte_a_weight_survives_a_change_of_dtype(kind, error):
    weight, x = randn(64, 256, device="cpu"), torch.randn(9, 256)
    assert relative_error(ByteRows([weight], kind).half()(x), x @ weight.float().T) < error
