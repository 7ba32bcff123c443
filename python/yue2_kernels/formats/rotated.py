"""Quantizes weights to 4 or 8 bits for the token kernel, which multiplies them by INT8 inputs.

Each group of 128 columns is rotated by one signed Hadamard matrix, which makes its weights close
to Gaussian, and is rounded to evenly spaced levels with a BF16 scale. The kernel rotates the
input's groups alike. Given the inputs that a matrix meets, 4-bit rounding follows GPTQ: it
minimizes the error of the matrix's output, and not that of each weight.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from yue2_kernels import reference
from yue2_kernels.kernels.loading import decode_kernel

GROUP = 128
# The steps between 4-bit levels to try, in a group's RMS. 0.335 is best for an endless Gaussian.
_STEPS = (0.27, 0.29, 0.31, 0.33, 0.35, 0.37, 0.40, 0.45)
# What is added to the diagonal of the inputs' second moments, as a share of its mean. The first
# is usual. The others are for inputs with one outlier so large that FP32 cannot factor the rest.
_DAMPINGS = (0.01, 0.1, 1.0)
# With this, inputs that have no correlation at all come out within 3% of plain rounding.
_SHRINKAGE = 4


class Quantized(NamedTuple):
    """A rotated matrix. 4-bit code n, from -8 to 7, has the level 16 n + 8."""

    levels: Tensor  # INT8, [rows, groups, 128]
    scales: Tensor  # BF16, [rows, groups]

    def dequantized(self) -> Tensor:
        """Return the BF16 matrix, with the rotation undone."""
        unrotated = self.levels.bfloat16() @ rotation(self.levels.device).bfloat16()
        return unrotated.mul_(self.scales[..., None]).flatten(1)


@functools.cache
@torch.inference_mode(False)
def rotation(device: torch.device) -> Tensor:
    """Return R, of ones and minus ones. A group x becomes R x, as in the kernels' `Rotation`."""
    sylvester = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 4)
    index = torch.arange(GROUP)
    g, t, h, e = index // 16, index // 4 % 4, index // 2 % 2, index % 2
    signs = 1 - 2 * (index**3 * 0x9E3779B1 >> 31 & 1)
    left, right = sylvester[8 * h + g][:, 8 * h + 2 * t + e], sylvester[2 * t + e][:, g]
    return (left * right * signs).to(device)


def rotate(x: Tensor) -> Tensor:
    """Rotate each group of the last dimension, and return FP32 [..., groups, 128]."""
    return x.float().unflatten(-1, (-1, GROUP)) @ rotation(x.device).T


def quantize_int8(weight: Tensor) -> Quantized:
    """Round each weight to the nearest of 255 levels."""
    groups = rotate(weight).div_(GROUP)
    scales = (groups.abs().amax(-1) / 127).bfloat16()
    levels = groups.div_(scales.float().clamp_min(1e-30)[..., None]).round_().clamp_(-127, 127)
    return Quantized(levels.to(torch.int8), scales)


def _candidate_steps(groups: Tensor) -> Tensor:
    """Return the steps to try, along a new first dimension. The last one clips nothing."""
    rms = groups.square().mean(-1).sqrt()
    steps = [*(rms * step for step in _STEPS), groups.abs().amax(-1) / 7.5]
    return torch.stack(steps).bfloat16().float()


def quantize_int4(weight: Tensor, moments: Tensor | None = None) -> Quantized:
    """Round to 16 levels. `moments` is X.T @ X for a sample X of the inputs, after `shrunk`."""
    groups = rotate(weight).div_(GROUP)
    if moments is not None:
        codes, steps = _round_for_output(groups, moments)
    else:

        def nearest(step: Tensor) -> Tensor:
            return (groups / step.clamp_min(1e-30)).floor_().clamp_(-8, 7)

        tried = _candidate_steps(groups)[..., None]
        losses = [nearest(step).add_(0.5).mul_(step).sub_(groups).norm(dim=-1) for step in tried]
        steps = tried[..., 0].gather(0, torch.stack(losses).argmin(0)[None])[0]
        codes = nearest(steps[..., None]).to(torch.int8)
    return Quantized(16 * codes + 8, (steps / 16).bfloat16())


def _factor(moments: Tensor) -> Tensor:
    """Return the upper triangular U for which U @ U.T is the damped moments."""
    for share in _DAMPINGS:
        damped, damping = moments.flip(0, 1), share * moments.diagonal().mean() + 1e-30
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        # Without rounding errors, no pivot would be below the damping.
        if not failed and lower.diagonal().min().square() > damping / 2:
            return lower.flip(0, 1)
    raise ValueError("the model's activations are not finite, so it cannot be calibrated")


def shrunk(moments: Tensor, samples: int) -> Tensor:
    """Move moments towards those of uncorrelated inputs, the more so the fewer the samples.

    Otherwise rounding would rely on correlations that only the sample has.
    """
    typical_eigenvalue = _factor(moments).diagonal().log().mean().mul(2).exp()
    moments.diagonal().add_(_SHRINKAGE * len(moments) / samples * typical_eigenvalue)
    return moments


def _round_for_output(groups: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Round column after column, and let the later columns make up for each one's error.

    Each group is rounded with every candidate step, and a row keeps the step that adds least to
    the error of its output. Returns the codes and the steps.
    """
    upper = _factor(rotate(rotate(moments).flatten(1).T).flatten(1))
    identity = torch.eye(len(upper), device=upper.device)
    feedback = torch.linalg.solve_triangular(upper, identity, upper=True)
    feedback *= (importance := upper.diagonal())[:, None]

    round_group = (decode_kernel() if groups.is_cuda else reference).round_group
    columns, rows = groups.flatten(1), torch.arange(len(groups), device=groups.device)
    codes, steps = torch.empty_like(groups, dtype=torch.int8), torch.empty_like(groups[..., 0])
    for index, group in enumerate(groups.unbind(1)):
        own = slice(GROUP * index, GROUP * (index + 1))
        tried = _candidate_steps(group)
        copies = group.repeat(len(tried), 1, 1)
        found, errors = round_group(copies, tried, feedback[own, own].contiguous())
        best = (errors * importance[own]).norm(dim=-1).argmin(0)
        codes[:, index], steps[:, index] = found[best, rows], tried[best, rows]
        columns[:, own.stop :].addmm_(errors[best, rows], feedback[own, own.stop :], alpha=-1)
    return codes, steps
