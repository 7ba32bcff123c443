"""The NAR stage's 8-bit attention against torch's, in float64."""

import pytest
import torch
import torch.nn.functional as F
from support.yue2 import randn, relative_error

from yue2_kernels import acoustic_kernel


def attend(q, *runs):
    kernels = acoustic_kernel()
    tiles, parts = kernels.empty_key_tiles([len(keys) for keys, _ in runs], q.device)
    tiles.fill_(0xFF)  # NaN, so that a byte that packing leaves out shows.
    for (keys, values), part in zip(runs, parts, strict=True):
        kernels.pack_key_tiles(keys, values, part)
    return kernels.attend_fp8(q, tiles)


def exact(q, *runs):
    q, keys, values = (x.double().transpose(0, 1)[None] for x in (q, *torch.cat(runs, 1)))
    return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)[0].transpose(0, 1)


# Around the edges of a warp's rows, a block's rows, a tile, and a lap of the ring.
@pytest.mark.parametrize(
    ("queries", "lengths"),
    [(1, [1]), (7, [127, 1]), (96, [128]), (97, [129, 300]), (200, [768, 1]), (500, [3000, 502])],
)
@pytest.mark.parametrize("sharpness", [0, 1, 4])
def test_it_is_attention_but_for_8_bit_rounding(queries, lengths, sharpness):
    q, runs = sharpness * randn(queries, 16, 128), [randn(2, n, 8, 128) for n in lengths]
    found, expected = attend(q, *runs), exact(q, *runs)
    # E4M3 leaves 2.6% of each value and 3.1% of each weight, and INT8 0.01 of a score of 1.
    assert relative_error(found, expected) < 0.05
    assert ((found - expected).norm(dim=-1) < 0.15 * expected.norm(dim=-1)).all()


def test_a_long_sum_has_no_bias():
    q, run = randn(64, 16, 128), randn(2, 20000, 8, 128)
    run[1] += 1
    assert relative_error(attend(q, run), exact(q, run)) < 0.005


def test_one_dominant_key_does_not_drown_ten_thousand_small_ones():
    q, run = randn(64, 16, 128) / 4, randn(2, 10000, 8, 128)
    # The first key scores 9.2 more than the rest, and so has as much weight as all of them.
    q[..., 0], run[0, :, :, 0], run[0, 0, :, 0] = 8, 0, 13
    run[1, 1:] += 1
    assert relative_error(attend(q, run), exact(q, run)) < 0.03


def test_padding_does_not_count_when_every_score_is_low():
    q, run = randn(9, 16, 128), randn(2, 5, 8, 128)
    q[..., 0], run[0, ..., 0] = 16, -16
    assert relative_error(attend(q, run), exact(q, run)) < 0.07


@pytest.mark.parametrize("where", ["q", "keys", "values"])
def test_nan_reaches_the_heads_that_meet_it_and_no_other(where):
    q, run = randn(50, 16, 128), randn(2, 300, 8, 128)
    expected = attend(q, run)
    {"q": q[:, ::2], "keys": run[0], "values": run[1]}[where][20, 3, 5] = torch.nan
    found = attend(q, run)
    assert found[20, 6].isnan().any()
    assert torch.equal(found[:, 8:], expected[:, 8:])


def test_hundreds_of_launches_agree():
    q, run = randn(2000, 16, 128), randn(2, 4000, 8, 128)
    first = attend(q, run)
    assert all(torch.equal(attend(q, run), first) for _ in range(300))


def test_a_wrong_argument_is_named():
    kernels, (keys, values), q = acoustic_kernel(), randn(2, 130, 8, 128), randn(3, 16, 128)
    tiles, _ = kernels.empty_key_tiles([130], q.device)
    for name, call in [
        ("keys", lambda: kernels.pack_key_tiles(keys[:, :4], values, tiles)),
        ("values", lambda: kernels.pack_key_tiles(keys, values[1:], tiles)),
        ("tiles", lambda: kernels.pack_key_tiles(keys, values, tiles[1:])),
        ("q", lambda: kernels.attend_fp8(q.half(), tiles)),
        ("tiles", lambda: kernels.attend_fp8(q, tiles[:0])),
    ]:
        with pytest.raises(RuntimeError, match=f": {name} must "):
            call()
