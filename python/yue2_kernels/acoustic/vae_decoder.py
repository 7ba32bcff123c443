"""Runs the VAE's decoder with channels last, and one fused kernel between any two convolutions."""

from typing import Any, NamedTuple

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
        self.weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
        self.bias = None if layer.bias is None else layer.bias.to(device)
        self._function = F.conv_transpose2d if isinstance(layer, nn.ConvTranspose1d) else F.conv2d
        self._options: dict[str, Any] = {
            "stride": (1, *layer.stride),
            "padding": (0, *layer.padding),
            "dilation": (1, *layer.dilation),
        }

    def __call__(self, x: Tensor) -> Tensor:
        """Convolve x, which is [1, 1, time, channels]."""
        out = self._function(x.permute(0, 3, 1, 2), self.weight, **self._options)
        return out.permute(0, 2, 3, 1).contiguous()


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


def _step(
    snake: _Snake,
    layer: _Conv,
    device: torch.device,
    opens_unit: bool = False,
) -> _Step:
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

    def __call__(self, latents: Tensor) -> Tensor:
        """Turn latents [1, 64, frames] into audio [1, 2, samples]."""
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=True):
            x = self._first(latents.to(self._device).mT[:, None].contiguous())
            bias, residual, unit_input = self._first.bias, None, None
            for step in self._steps:
                activated = acoustic_kernel().snake(x, bias, residual, step.alpha, step.gain)
                residual, unit_input = unit_input, x if step.opens_unit else None
                del x
                x, bias = step.convolution(activated), step.convolution.bias
                del activated
        return self._finish(x[:, 0].mT)
