"""The quantizers against the reference, and the products exactly, given their indices."""

import pytest
import torch
from support.yue2 import (
    ACT_EPS,
    INV_SQRT_BLOCK,
    RMS_EPS,
    awkward_rows,
    operands,
    orbitquant_layer,
    randn,
    relative_error,
)

from yue2_kernels import fused_kernel, reference, rms_kernel

ROWS = range(1, 9)
SHAPES = [
    (4096, 2048),
    (2048, 2048),
    (12288, 2048),
    (2048, 6144),
    (32769, 2048),
    (151644, 2048),
    (7, 2048),
    (40001, 6144),
]
PLAIN = (ACT_EPS, INV_SQRT_BLOCK)
fused = fused_kernel()


def rotation_of(width):
    return operands(orbitquant_layer(16, width))[0]


def random_weight(features, width):
    packed = torch.randint(256, (features * width // 2,), dtype=torch.uint8, device="cuda")
    return packed, randn(features), *operands(orbitquant_layer(16, width))[1][2:]


def assert_quantized(found, values, norm_factor=1):
    """Summation order moves a norm by ulps, and so an index only if it sits on a boundary."""
    perm, signs, boundaries = rotation_of(values.shape[-1])
    rotated, norms = reference.rotate(values, perm, signs, ACT_EPS)
    indices = reference.unpack(found[0])
    assert (indices >= torch.bucketize(rotated - 1e-7, boundaries)).all()
    assert (indices <= torch.bucketize(rotated + 1e-7, boundaries)).all()
    assert (indices[norms == 0] == 7).all()
    torch.testing.assert_close(found[1], norms * norm_factor, rtol=1e-6, atol=0)


@pytest.mark.parametrize("threads", [256, 512])
@pytest.mark.parametrize("rows", ROWS)
def test_wq_plain_is_exact_in_the_librarys_order(rows, threads):
    arguments = (awkward_rows(rows, 2048), *rotation_of(2048), *PLAIN, threads)
    for found, expected in zip(
        fused.wq_plain(*arguments), reference.wq_plain(*arguments), strict=True
    ):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("rows", ROWS)
def test_the_other_quantizers(rows):
    x, h, gamma, gu = (
        awkward_rows(rows, 2048),
        randn(rows, 2048),
        randn(2048),
        awkward_rows(rows, 12288),
    )
    assert_quantized(fused.wq_plain(x, *rotation_of(2048), *PLAIN, 0), x)
    assert_quantized(fused.wq_plain(gu[:, :6144], *rotation_of(6144), *PLAIN, 256), gu[:, :6144])
    assert_quantized(fused.wq_swiglu(gu, *rotation_of(6144), *PLAIN), reference.swiglu(gu))
    rest = (gamma, *rotation_of(2048), RMS_EPS, ACT_EPS)
    found = rms_kernel().rmsquant(x, *rest)
    assert_quantized(
        found, x.float() * gamma, (x.double().square().mean(-1) + RMS_EPS).rsqrt().float()
    )
    assert all(map(torch.equal, fused.wq_rms(x, *rest), found))
    assert all(
        map(torch.equal, fused.rmsquant_add(x, h, *rest), (*fused.wq_rms(x + h, *rest), x + h))
    )


@pytest.mark.parametrize(("features", "width"), SHAPES)
def test_w4a4_products(features, width):
    weight, rotation = random_weight(features, width), rotation_of(width)
    x, h, bias = awkward_rows(8, width), randn(8, width), randn(features)
    gammas = [None, randn(width)] if width == 2048 else [None]
    for gamma, residual in ((g, r) for g in gammas for r in (None, h)):
        total = x if residual is None else x + h
        if gamma is None:
            packed, norms = fused.wq_plain(total, *rotation, *PLAIN, 256)
        else:
            packed, norms = fused.wq_rms(total, gamma, *rotation, RMS_EPS, ACT_EPS)
        expected = reference.gemv_w4a4(packed, norms, *weight)
        for rows in ROWS:
            arguments = (x[:rows], gamma, *rotation, RMS_EPS, *PLAIN, *weight)
            out, x_new = fused.fused_gemv2(*arguments, h=None if residual is None else h[:rows])
            assert torch.equal(out, expected[:rows])
            assert torch.equal(
                fused.gemv_w4a4(packed[:rows], norms[:rows], *weight), expected[:rows]
            )
            if residual is None:
                assert x_new is None
                assert torch.equal(fused.fused_gemv(*arguments, virtual_threads=256), out)
            else:
                assert torch.equal(x_new, total[:rows])
                if features % 16 == 0:
                    gated, _ = fused.fused_gemv2(*arguments, h=h[:rows], swiglu=True)
                    assert torch.equal(gated, reference.swiglu(out))
    biased = fused.gemv_w4a4(packed, norms, *weight, bias)
    assert torch.equal(biased, reference.gemv_w4a4(packed, norms, *weight, bias))


def test_any_table_of_codes():
    packed_w, row_norms, *_ = random_weight(48, 2048)
    quantized = fused.wq_plain(randn(3, 2048), *rotation_of(2048), *PLAIN, 0)
    edges = torch.tensor([-127, -126, -2, -1, 0, 1, 2, 126, 127], dtype=torch.int8, device="cuda")
    for _ in range(40):
        weight = (packed_w, row_norms, *(edges[torch.randint(9, (16,))] for _ in "aw"), 0.5, 0.25)
        assert torch.equal(
            fused.gemv_w4a4(*quantized, *weight), reference.gemv_w4a4(*quantized, *weight)
        )


@pytest.mark.parametrize("width", [2048, 6144])
def test_against_orbitquants_true_centroids(width):
    layer, x = orbitquant_layer(512, width), randn(8, width)
    rotation, weight = operands(layer)
    # INT8 surrogates stand for the centroids to about 0.5%.
    assert (
        relative_error(fused.fused_gemv(x, None, *rotation, 0.0, *PLAIN, *weight), layer(x)) < 0.01
    )


@pytest.mark.parametrize(("features", "width"), [*SHAPES[:6], (5, 64), (33, 576)])
def test_w8a8(features, width):
    from orbitquant.int8_head import Int8RowLinear, quantize_int8_rows

    weight, x = quantize_int8_rows(randn(features, width)), awkward_rows(8, width)
    # Nine rows, so that the library takes torch's integer GEMM.
    expected = Int8RowLinear(*weight)(torch.cat([x, x[:1]]))
    for rows in ROWS:
        quantized = fused.quantize_rows_int8(x[:rows])
        assert all(map(torch.equal, quantized, quantize_int8_rows(x[:rows])))
        assert torch.equal(fused.gemv_w8a8(*quantized, *weight), expected[:rows])
