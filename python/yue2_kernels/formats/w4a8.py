"""The W4A8 format: 4-bit weights with a rotation folded in, for 8-bit activations.

Each group of 128 columns is rotated by one signed Hadamard matrix, which makes its weights close
to Gaussian, and is then rounded to 16 even levels with a BF16 scale. The product rotates the
activations' groups alike, and rounds each to INT8.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 128
TILE_ROWS, TILE_COLUMNS = 16, 2048
_CODE_BYTES = TILE_ROWS * TILE_COLUMNS // 2
TILE_BYTES = _CODE_BYTES + 2 * TILE_ROWS * TILE_COLUMNS // GROUP
# Steps between levels to try, in a group's RMS. 0.335 is best for an endless Gaussian.
_STEPS = (0.27, 0.29, 0.31, 0.33, 0.35, 0.37, 0.40, 0.45)


@functools.cache
@torch.inference_mode(False)
def rotation(device: torch.device) -> Tensor:
    """R, of ones and minus ones, so that a rotated group is R x. It is kernels' `Rotation`."""
    sylvester = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4)
    index = torch.arange(GROUP)
    g, t, h, e = index // 16, index // 4 % 4, index // 2 % 2, index % 2
    signs = 1 - 2 * (index**3 * 0x9E3779B1 >> 31 & 1)
    left, right = sylvester[8 * h + g][:, 8 * h + 2 * t + e], sylvester[2 * t + e][:, g]
    return (left * right * signs).to(device)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from -8 to 7 as [N, groups, 128], and their scales. Code n stands for 16 n + 8."""
    rotated = weight.float().unflatten(1, (-1, GROUP)) @ rotation(weight.device).T / GROUP
    rms = rotated.square().mean(-1, keepdim=True).sqrt()
    # The last candidate clips nothing, for a group that is far from Gaussian.
    steps = [*(rms * step for step in _STEPS), rotated.abs().amax(-1, keepdim=True) / 7.5]
    scales = (torch.cat(steps, -1) / 16).bfloat16()

    def codes(scale: Tensor) -> Tensor:
        return (rotated / (16 * scale.float()).clamp_min(1e-38)).floor_().clamp_(-8, 7)

    errors = [
        codes(scale).add_(0.5).mul_(16 * scale.float()).sub_(rotated).norm(dim=-1)
        for scale in scales.split(1, -1)
    ]
    best = scales.gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))
    return codes(best).to(torch.int8), best[..., 0]


def pack(codes: Tensor, scales: Tensor) -> Tensor:
    """Tiles of 16 rows by 2048 columns, as [tiles, TILE_BYTES], row of tiles after row."""
    high, low = codes.view(torch.uint8).unflatten(-1, (-1, 2, 4)).unbind(-2)
    nibbles = (high << 4 | low & 15).view(len(codes) // TILE_ROWS, TILE_ROWS, -1, 16, GROUP // 2)
    ordered = scales.view(len(nibbles), 2, 8, -1, 16).permute(0, 3, 4, 2, 1).contiguous()
    parts = nibbles.permute(0, 2, 3, 1, 4).flatten(2), ordered.view(torch.uint8).flatten(2)
    return torch.cat(parts, -1).flatten(0, 1)


def unpack(tiles: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    across = columns // TILE_COLUMNS
    nibbles = tiles[:, :_CODE_BYTES].view(torch.int8).view(-1, across, 16, TILE_ROWS, 16, 4)
    nibbles = nibbles.permute(0, 3, 1, 2, 4, 5)
    codes = torch.stack([nibbles, nibbles << 4], -2) >> 4
    scales = tiles[:, _CODE_BYTES:].view(torch.bfloat16).view(-1, across, 16, 8, 2)
    scales = scales.permute(0, 4, 3, 1, 2).reshape(-1, columns // GROUP)
    return codes.reshape(*scales.shape, GROUP), scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The BF16 matrix, in the original columns."""
    levels = (16 * codes + 8).bfloat16()
    return ((levels @ rotation(codes.device).bfloat16()) * scales[..., None]).flatten(1)


def product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """The kernel's arithmetic in FP32, without its roundings to BF16."""
    rotated = x.float().unflatten(-1, (-1, GROUP)) @ rotation(x.device).T
    step = rotated.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    weight = (16 * codes + 8) * scales.float()[..., None]
    return F.linear(((rotated / step).round() * step).flatten(-2), weight.flatten(1))
