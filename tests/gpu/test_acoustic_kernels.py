import pytest
import torch
import torch.nn.functional as F
import yue2_model
from support.yue2 import RMS_EPS, awkward_rows, pipeline, randn, relative_error
from yue2.modeling_vae import snake_beta

import yue2_kernels as yk
from yue2_kernels import acoustic_kernel
from yue2_kernels.acoustic.vae_decoder import FusedDecoder
from yue2_kernels.layerwise import fused_layer


@pytest.mark.parametrize("kind", ["plain", "norm", "swiglu"])
@pytest.mark.parametrize("width", [2048, 6144])
def test_fp8_rows_are_torchs_rounding(kind, width):
    x = awkward_rows(37, width * (2 if kind == "swiglu" else 1)).contiguous()
    gamma, exact = randn(width) if kind == "norm" else None, x.double()
    if kind == "norm":
        exact = F.rms_norm(exact, (width,), gamma.double(), RMS_EPS)
    if kind == "swiglu":
        exact = F.silu(exact[:, :width]) * exact[:, width:]
    values, scales = acoustic_kernel().quantize_fp8(x, gamma, RMS_EPS, kind == "swiglu")
    expected_scales = exact.abs().amax(-1, keepdim=True) / 448
    torch.testing.assert_close(scales.double(), expected_scales, rtol=1e-5, atol=1e-20)
    expected = (exact / expected_scales.clamp_min(1e-30)).to(values.dtype)
    # A value on the edge between two may go either way.
    assert (values.float() != expected.float()).float().mean() < 0.005
    assert relative_error(values.float(), expected.float()) < 0.01


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("width", [8, 2048, 6152])
def test_widened_rows_are_torchs(dtype, width):
    values = (40 * torch.randn(37, width, device="cuda")).clamp(-127, 127).to(dtype)
    scales = torch.rand(37, device="cuda")
    expected = (values.float() * scales[:, None]).bfloat16()
    assert torch.equal(acoustic_kernel().widen_rows(values, scales), expected)


@pytest.mark.parametrize("with_residual", [False, True])
def test_snake_is_yue2s(with_residual):
    x, residual = 5 * torch.randn(2, 301, 12, device="cuda")
    bias, alpha, beta = torch.rand(3, 12, device="cuda") + 0.5
    total = x + bias + residual * with_residual
    out = acoustic_kernel().snake(x, bias, residual if with_residual else None, alpha, 1 / beta)
    torch.testing.assert_close(x, total)
    torch.testing.assert_close(out, snake_beta(total, alpha, beta))
    with pytest.raises(RuntimeError, match=": alpha must have 12 elements"):
        acoustic_kernel().snake(x, bias, None, alpha[:8], beta)


@pytest.mark.parametrize(("tf32", "limit"), [(False, 1e-5), (True, 0.003)])
@pytest.mark.parametrize("frames", [1, 21])
def test_the_fused_vae_is_yue2s_but_for_rounding(frames, tf32, limit):
    vae, latents = yue2_model.random_vae(), torch.randn(1, 64, frames)
    found = FusedDecoder(vae.decoder, torch.device("cuda"))(latents, tf32).cpu()
    assert relative_error(found, vae.decode(latents)) < limit


def test_without_fp8_arithmetic_fp8_weights_are_widened(monkeypatch):
    pipe = pipeline()
    yk.accelerate(pipe, "w4a8_fp8")
    result = pipe(**yue2_model.song(20, 300))
    monkeypatch.setattr(fused_layer, "has_fp8", lambda _: False)
    monkeypatch.delattr(torch, "_scaled_mm")
    assert relative_error(pipe.synthesize(result.semantic), result.latents) < 0.02
