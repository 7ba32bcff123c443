"""The weight formats, as bytes that the kernel and saved files rely on."""

import hashlib
import random

import pytest
import torch
import torch.nn.functional as F
from orbitquant.config import OrbitQuantConfig
from orbitquant.layers import OrbitQuantLinear
from support.yue2 import randn, relative_error

from yue2_kernels.formats import rotated, tiles
from yue2_kernels.formats.byte_rows import FP8, ByteRows

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_rotation_is_a_hadamard_matrix_that_never_changes():
    rotation = rotated.rotation(CPU)
    assert torch.equal(rotation.abs(), torch.ones(128, 128))
    assert torch.equal(rotation @ rotation.T, 128 * torch.eye(128))
    # Without its signs, a constant group would land in one value.
    assert (rotation @ torch.ones(128)).abs().max() < 48
    # Saved models have it folded in.
    digest = hashlib.sha256(rotation.to(torch.int8).numpy().tobytes()).hexdigest()
    assert digest[:16] == "9ca956bab6e67165"


def stored_number(name, tile, row, group, column):
    """Read one weight and its scale where the manual says that they lie."""
    pieces = tile.view({"w4a8": 1, "int8": 2, "bf16": 4}[name], -1)
    start = 1024 * group + 64 * row
    if name == "bf16":
        piece = pieces[column // 2 % 2 * 2 + column // 16 % 2]
        at = start + column // 32 * 16 + column // 4 % 4 * 4 + column % 2 * 2
        return piece[at : at + 2].view(torch.bfloat16).item(), 1
    piece = pieces[column // 16 % len(pieces)]
    scale = piece[16384:].view(torch.bfloat16)[16 * group + row % 8 * 2 + row // 8].item()
    if name == "int8":
        return piece.view(torch.int8)[start + column // 32 * 16 + column % 16].item(), scale
    byte = piece[start + column // 8 * 4 + column % 4].item()
    code = byte & 15 if column & 4 else byte >> 4
    return 16 * ((code ^ 8) - 8) + 8, scale


@pytest.mark.parametrize("name", tiles.TILE_FORMATS)
@pytest.mark.parametrize("seed", range(4))
def test_a_tile_holds_each_weight_where_the_manual_says(name, seed):
    pick = random.Random(seed)
    rows, across = 16 * pick.randint(1, 3), pick.choice([1, 3])
    weight = randn(rows, 2048 * across, device="cpu")
    packed = tiles.pack(name, weight)
    if name == "bf16":
        levels, scales = weight.view(rows, -1, 128), torch.ones(rows, 16 * across)
    else:
        levels, scales = (rotated.quantize_int8 if name == "int8" else rotated.quantize_int4)(
            weight
        )
    for _ in range(50):
        row, group, column = (pick.randrange(size) for size in levels.shape)
        tile = packed[row // 16 * across + group // 16]
        expected = levels[row, group, column].item(), scales[row, group].item()
        assert stored_number(name, tile, row % 16, group % 16, column) == expected
    # The best 16 even levels leave 10.7% of a Gaussian.
    limit = {"bf16": 0, "int8": 0.008, "w4a8": 0.107}[name]
    assert relative_error(tiles.unpack(name, packed, rows), weight) <= limit


@pytest.mark.parametrize("outliers", ["none", "weights", "activations"])
def test_w4a8_is_closer_than_orbitquant(outliers):
    dense, x = torch.nn.Linear(2048, 256, bias=False).requires_grad_(False), torch.randn(64, 2048)
    if outliers != "none":
        (dense.weight if outliers == "weights" else x)[:, ::300] *= 40
    config = OrbitQuantConfig(runtime_mode="dequant_bf16", activation_kernel_backend="cpu")
    peer = OrbitQuantLinear.from_linear(dense, config=config, module_name="x")
    ours = F.linear(x, rotated.quantize_int4(dense.weight).dequantized().float())
    assert relative_error(ours, dense(x)) < min(0.107, relative_error(peer(x), dense(x)))


def test_calibration_lowers_the_error_on_inputs_that_it_never_saw():
    weight, mixing = torch.randn(64, 384), torch.randn(384, 384) * torch.logspace(0, -2, 384)
    seen, unseen = torch.randn(2, 2000, 384) @ mixing.T
    plain, calibrated = (
        relative_error(unseen @ quantized.dequantized().float().T, unseen @ weight.T)
        for quantized in (rotated.quantize_int4(weight, m) for m in (None, seen.T @ seen))
    )
    assert calibrated < 0.5 * plain


def test_a_small_sample_of_uncorrelated_inputs_does_no_harm():
    weight, seen = torch.randn(128, 512), torch.randn(1024, 512)
    plain, calibrated = (
        relative_error(rotated.quantize_int4(weight, moments).dequantized(), weight)
        for moments in (None, rotated.shrunk(seen.T @ seen, len(seen)))
    )
    assert calibrated < 1.03 * plain


def test_moments_that_rounding_made_indefinite_are_damped_more():
    weight, moments = torch.randn(16, 128), torch.eye(128)
    moments[0, 0] = -0.05
    assert relative_error(rotated.quantize_int4(weight, moments).dequantized(), weight) < 0.12
    with pytest.raises(ValueError, match="not finite"):
        rotated.quantize_int4(weight, moments * torch.nan)


@pytest.mark.parametrize("moments", [None, torch.eye(256), torch.zeros(256, 256)])
def test_a_group_of_zeros_stays_zero(moments):
    weight = torch.randn(16, 256)
    weight[3, 128:] = 0
    found = rotated.quantize_int4(weight, moments).dequantized()
    assert found[3, 128:].abs().max() < 1e-6
    assert relative_error(found, weight) < 0.107
    assert not rotated.quantize_int8(weight).dequantized()[3, 128:].any()


@pytest.mark.parametrize(("kind", "error"), [(torch.int8, 0.01), (FP8, 0.03)])
def test_a_byte_a_weight_survives_a_change_of_dtype(kind, error):
    weight, x = randn(64, 256, device="cpu"), torch.randn(9, 256)
    assert relative_error(ByteRows([weight], kind).half()(x), x @ weight.float().T) < error
