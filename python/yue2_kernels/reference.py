"""The kernels of the `fast`, `rms` and `fused` folders, and `round_group`, in plain PyTorch.

Each function takes the arguments of the kernel of its name, whose docstring describes it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[Tensor, Tensor]
BLOCK = 2048
HEAD_DIM = 128
INV_SQRT_BLOCK = BLOCK**-0.5


def rmsnorm(x: Tensor, gamma: Tensor, eps: float, h: Tensor | None = None) -> Tensor:
    x = x if h is None else x + h
    return x * _rms_factor(x, eps).to(x.dtype) * gamma


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (a, b), c, s = x.chunk(2, -1), cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([a * c - b * s, b * c + a * s], -1)


def swiglu(gu: Tensor) -> Tensor:
    gate, up = gu.chunk(2, -1)
    return F.silu(gate) * up


def qkv_decode(
    qkv: Tensor,
    q_gamma: Tensor,
    k_gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    num_heads: int,
    eps: float,
) -> Tensor:
    kv_heads = keys.shape[2]
    q, k, v = qkv.unflatten(-1, (-1, HEAD_DIM)).split([num_heads, kv_heads, kv_heads], 2)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    rows = torch.arange(len(qkv), device=qkv.device)
    keys[rows, positions] = rope(rmsnorm(k, k_gamma, eps), cos, sin)[:, 0]
    values[rows, positions] = v[:, 0]
    return rope(rmsnorm(q, q_gamma, eps), cos, sin)


def hadamard(x: Tensor) -> Tensor:
    """Apply the unnormalized Sylvester Hadamard transform to each block of 2048."""
    out = x
    for stride in (2**level for level in range(11)):
        a, b = out.reshape(-1, 2, stride).unbind(1)
        out = torch.stack([a + b, a - b], 1)
    return out.view(x.shape)


def rotate(
    x: Tensor,
    perm: Tensor,
    signs: Tensor,
    act_eps: float,
    inv_sqrt_block: float = INV_SQRT_BLOCK,
    virtual_threads: int = 0,
) -> Pair:
    """Return the values that the quantizer rounds, and the rows' norms."""
    permuted = x.reshape(-1, x.shape[-1]).float()[:, perm.long()] * signs
    if virtual_threads and x.shape[-1] == BLOCK:
        first, *rest = permuted.square().split(virtual_threads, -1)
        squares = sum(rest, first)
        while squares.shape[-1] > 1:
            squares = torch.add(*squares.chunk(2, -1))
    else:
        squares = permuted.double().square().sum(-1, keepdim=True).float()
    # In float64, since a vectorized FP32 square root may be off by an ulp.
    norms = squares.double().sqrt().float()
    return hadamard(permuted * (norms + act_eps).reciprocal()) * inv_sqrt_block, norms[:, 0]


def pack(indices: Tensor) -> Tensor:
    """Put two 4-bit indices into each byte, the first in the low half."""
    return (indices[..., 0::2] | indices[..., 1::2] << 4).to(torch.uint8)


def unpack(packed: Tensor) -> Tensor:
    """Undo `pack`."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2).int()


def wq_plain(
    x: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    act_eps: float,
    inv_sqrt_block: float,
    virtual_threads: int = 256,
) -> Pair:
    values, norms = rotate(x, perm, signs, act_eps, inv_sqrt_block, virtual_threads)
    return pack(torch.bucketize(values, boundaries)), norms


def wq_swiglu(
    gu: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    act_eps: float,
    inv_sqrt_block: float,
) -> Pair:
    return wq_plain(swiglu(gu), perm, signs, boundaries, act_eps, inv_sqrt_block, 0)


def rmsquant(
    x: Tensor,
    gamma: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
) -> Pair:
    scaled = x.float() * gamma.float()
    packed, norms = wq_plain(scaled, perm, signs, boundaries, act_eps, INV_SQRT_BLOCK, 0)
    return packed, norms * _rms_factor(x, rms_eps).flatten()


wq_rms = rmsquant


def rmsquant_add(
    x: Tensor,
    h: Tensor,
    gamma: Tensor,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return *rmsquant(x + h, gamma, perm, signs, boundaries, rms_eps, act_eps), x + h


def gemv_w4a4(
    packed: Tensor,
    norms: Tensor,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    bias: Tensor | None = None,
) -> Tensor:
    sums = _exact_sums(ac[unpack(packed)], wc[unpack(packed_w.view(row_norms.numel(), -1))])
    scales = norms[:, None] * row_norms.float() * (norms.new_tensor(asc) * norms.new_tensor(wsc))
    if bias is None:
        return (sums * scales).bfloat16()
    # A fused multiply-add: float64 holds the product exactly.
    return (sums.double() * scales.double() + bias.double()).float().bfloat16()


def fused_gemv(
    x: Tensor,
    gamma: Tensor | None,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
    inv_sqrt_block: float,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    virtual_threads: int = 256,
) -> Tensor:
    if gamma is None:
        quantized = wq_plain(x, perm, signs, boundaries, act_eps, inv_sqrt_block, virtual_threads)
    else:
        quantized = rmsquant(x, gamma, perm, signs, boundaries, rms_eps, act_eps)
    return gemv_w4a4(*quantized, packed_w, row_norms, ac, wc, asc, wsc)


def fused_gemv2(
    x: Tensor,
    gamma: Tensor | None,
    perm: Tensor,
    signs: Tensor,
    boundaries: Tensor,
    rms_eps: float,
    act_eps: float,
    inv_sqrt_block: float,
    packed_w: Tensor,
    row_norms: Tensor,
    ac: Tensor,
    wc: Tensor,
    asc: float,
    wsc: float,
    h: Tensor | None = None,
    virtual_threads: int = 256,
) -> tuple[Tensor, Tensor | None]:
    x = x if h is None else x + h
    quantizer = (perm, signs, boundaries, rms_eps, act_eps, inv_sqrt_block)
    out = fused_gemv(x, gamma, *quantizer, packed_w, row_norms, ac, wc, asc, wsc, virtual_threads)
    return out, None if h is None else x


def quantize_rows_int8(x: Tensor) -> Pair:
    values = x.reshape(-1, x.shape[-1]).float()
    # By a tensor: on CUDA, torch turns division by a Python number into a product.
    scales = values.abs().amax(-1).clamp_min(1e-12) / values.new_full((), 127)
    return (values / scales[:, None]).round().clamp(-127, 127).to(torch.int8), scales


def gemv_w8a8(q: Tensor, s: Tensor, rows: Tensor, scale: Tensor) -> Tensor:
    return (_exact_sums(q, rows) * (s[:, None] * scale)).bfloat16()


def round_group(values: Tensor, steps: Tensor, feedback: Tensor) -> Pair:
    errors, codes = values.movedim(-1, 0).clone(memory_format=torch.contiguous_format), []
    for k in range(len(errors)):
        errors[k] -= torch.tensordot(feedback[:k, k], errors[:k], 1)
        codes.append((errors[k] / steps.clamp_min(1e-30)).floor().clamp(-8, 7))
        errors[k] -= (codes[k] + 0.5) * steps
    return torch.stack(codes, -1).to(torch.int8), errors.movedim(0, -1)


def _rms_factor(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


def _exact_sums(activations: Tensor, weights: Tensor) -> Tensor:
    """Compute integer dot products in float64, which holds them exactly, and round them to FP32."""
    parts = [activations.double() @ rows.double().t() for rows in weights.split(8192)]
    return torch.cat(parts, -1).float()
