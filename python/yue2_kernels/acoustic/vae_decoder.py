"""Runs the VAE's decoder with channels last, and one fused kernel between any two convolutions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yue2_kernels.interfaces import Vae, VaeDecoder
from yue2_kernels.kernels.loading import acoustic_kernel

_Conv = nn.Conv1d | nn.ConvTranspose1d


class _Convolution:
    """A convolution with its weight norm folded in. The activation after it adds its bias."""

    def __init__(self, layer: _Conv, device: torch.device) -> None:
        direction, length = (layer.get_parameter(f"weight_{x}").to(device) for x in "vg")
        weight = torch._weight_norm(direction, length)
        self.bias = None if layer.bias is None else layer.bias.to(device)
        self._padding, self._dilation = int(layer.padding[0]), layer.dilation[0]
        self._channels, self._cropped = layer.out_channels, 0
        if isinstance(layer, nn.ConvTranspose1d):
            # Its kernel is two strides long. So it is a plain convolution with two taps, which
            # gives a stride's samples at once. cuDNN runs that several times faster.
            weight = weight.unflatten(2, (2, -1)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
            self._padding, self._cropped = 1, self._padding
        self._taps = weight.mT.contiguous()  # [outputs, taps, inputs]

    def __call__(self, x: Tensor, tf32: bool) -> Tensor:
        """Convolve x, which is [time, channels]."""
        if tf32:
            image, taps = x[None, None].permute(0, 3, 1, 2), self._taps[:, None].permute(0, 3, 1, 2)
            out = F.conv2d(image, taps, None, 1, (0, self._padding), (1, self._dilation))[0, :, 0].T
        else:  # In FP32, one matrix product for each tap is faster than cuDNN.
            first, *rest = self._taps.permute(1, 2, 0)
            x = F.pad(x, (0, 0, self._padding, self._padding)) if self._padding else x
            out = x[: len(x) - len(rest) * self._dilation] @ first
            for index, tap in enumerate(rest, 1):
                out.addmm_(x.narrow(0, index * self._dilation, len(out)), tap)
        out = out.contiguous().view(-1, self._channels)
        return out[self._cropped : len(out) - self._cropped]


class _Step(NamedTuple):
    """An activation, and the convolution after it."""

    alpha: Tensor
    gain: Tensor
    convolution: _Convolution
    opens_unit: bool  # Its input is added to the output of the step after it.


class _Snake(nn.Module):
    """YuE2's SnakeBeta activation."""

    alpha: Tensor
    beta: Tensor
    alpha_logscale: bool
    no_div_by_zero: float


def _step(snake: _Snake, layer: _Conv, device: torch.device, opens_unit: bool = False) -> _Step:
    alpha, beta = (p.exp() if snake.alpha_logscale else p for p in (snake.alpha, snake.beta))
    gain = 1 / (beta + snake.no_div_by_zero)
    return _Step(alpha.to(device), gain.to(device), _Convolution(layer, device), opens_unit)


def can_fuse(vae: Vae) -> bool:
    """Say whether the VAE has the Snake activations and the widths that the kernel takes."""
    *_, activation, last, _ = vae.decoder.layers
    return hasattr(activation, "alpha_logscale") and last.in_channels % 4 == 0


class FusedDecoder:
    """A copy of a decoder's weights on `device`, which computes what the decoder computes."""

    def __init__(self, decoder: VaeDecoder, device: torch.device) -> None:
        first, *blocks, snake, last, self._finish = decoder.layers
        self._first, self._device = _Convolution(first, device), device
        self._steps = []
        for block in blocks:
            self._steps.append(_step(block.layers[0], block.layers[1], device))
            for unit in block.layers[2:]:
                self._steps.append(_step(unit.layers[0], unit.layers[1], device, opens_unit=True))
                self._steps.append(_step(unit.layers[2], unit.layers[3], device))
        self._steps.append(_step(snake, last, device))

    def __call__(self, latents: Tensor, tf32: bool) -> Tensor:
        """Turn latents [1, 64, frames] into audio [1, 2, samples]."""
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=tf32):
            x = self._first(latents.to(self._device)[0].T.contiguous(), tf32)
            bias, residual, unit_input = self._first.bias, None, None
            for step in self._steps:
                activated = acoustic_kernel().snake(x, bias, residual, step.alpha, step.gain)
                residual, unit_input = unit_input, x if step.opens_unit else None
                del x
                x, bias = step.convolution(activated, tf32), step.convolution.bias
                del activated
        return self._finish(x.T[None])
