"""The W4A4 projections of one decode step, and the routes that choose among them.

Each takes 1 to 8 BF16 rows on a GPU, and an OrbitQuant layer or a group of them.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from yue2_kernels.linear import Linear
from yue2_kernels.loading import fused_kernel, kernel, rms_kernel
from yue2_kernels.reference import INV_SQRT_BLOCK
from yue2_kernels.state import Module, state_of

_ROUTES = range(4)
_ONE_LAUNCH_ROUTES = (1, 2)


def install_fused_gemv(model: Module, enabled: int, virtual_threads: int | None = None) -> None:
    """Set the route: 0 quantizer then product, 1 fused_gemv, 2 fused_gemv2, 3 rmsquant_add."""
    if enabled not in _ROUTES:
        raise ValueError(f"the route must be 0, 1, 2 or 3, not {enabled!r}")
    if virtual_threads not in (None, 0, 256, 512):
        raise ValueError(f"virtual_threads must be None, 0, 256 or 512, not {virtual_threads!r}")
    state = state_of(model)
    state.route, state.virtual_threads = int(enabled), virtual_threads


def install_wq(model: Module, rms: bool, oproj: bool, down: bool) -> None:
    """Select the wq entries on routes 0 and 3. They give the same bits as the default ones."""
    chosen = {"rms": rms, "oproj": oproj, "down": down}
    state_of(model).wq = frozenset(name for name, enabled in chosen.items() if enabled)


def install_epi_add(model: Module, enabled: bool) -> None:
    """For one row, add the residual before the product is rounded."""
    state_of(model).epi_add = bool(enabled)


def install_triton_quant(model: Module, names: Iterable[str], enabled: bool) -> None:
    """Use OrbitQuant's Triton quantizer for `o_proj`. It is an experiment, and no faster."""
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - {"o", "oproj", "o_proj"}:
        raise ValueError(f"only o_proj has a Triton quantizer, not {min(unknown)!r}")
    if chosen:
        state_of(model).triton_quant = bool(enabled)


def _threads(linear: Linear, x: Tensor) -> int:
    if linear.state.virtual_threads is not None:
        return linear.state.virtual_threads
    return 512 if x.is_cuda and torch.cuda.get_device_capability(x.device) == (8, 9) else 256


def _product(
    x: Tensor, quantized: Iterable[Tensor], linear: Linear, residual: Tensor | None = None
) -> Tensor:
    as_bias = residual is not None and linear.state.epi_add and x.numel() == x.shape[-1]
    bias = residual.reshape(-1) if as_bias and residual is not None else None
    out: Tensor = fused_kernel().gemv_w4a4(*quantized, *linear.weight, bias).view(*x.shape[:-1], -1)
    return out if as_bias else _add(out, residual)


def _add(out: Tensor, residual: Tensor | None) -> Tensor:
    return out if residual is None else residual + out


def one_launch(
    x: Tensor,
    h: Tensor | None,
    norm: Module,
    linear: Linear,
    threads: int = 0,
    swiglu: bool = False,
) -> tuple[Tensor, Tensor]:
    """The projection of x + h through `norm` (which may be None), and x + h."""
    gamma, eps = (None, 0.0) if norm is None else (norm.weight.detach(), norm.eps)
    quantizer = (*linear.rotation, eps, linear.act_eps, INV_SQRT_BLOCK)
    out, x_new = fused_kernel().fused_gemv2(
        x, gamma, *quantizer, *linear.weight, h, threads, swiglu
    )
    return out.view(*x.shape[:-1], -1), x if x_new is None else x_new


def rms_project(x: Tensor, norm: Module, linear: Module) -> Tensor:
    linear = Linear.of(linear)
    quantize = fused_kernel().wq_rms if "rms" in linear.state.wq else rms_kernel().rmsquant
    quantized = quantize(x, norm.weight.detach(), *linear.rotation, norm.eps, linear.act_eps)
    return _product(x, quantized, linear)


def rms_project_fused(x: Tensor, norm: Module, linear: Module) -> Tensor:
    return rms_project2(x, None, norm, linear)[0]


def rms_project2(
    x: Tensor, h: Tensor | None, norm: Module, linear: Module
) -> tuple[Tensor, Tensor]:
    """The projection of x + h, and that sum."""
    return one_launch(x, h, norm, Linear.of(linear))


def rms_project_add(
    x: Tensor, h: Tensor | None, norm: Module, linear: Module
) -> tuple[Tensor, Tensor]:
    """The same in two launches."""
    if h is None:
        return rms_project(x, norm, linear), x
    linear = Linear.of(linear)
    *quantized, x_new = fused_kernel().rmsquant_add(
        x, h, norm.weight.detach(), *linear.rotation, norm.eps, linear.act_eps
    )
    return _product(x, quantized, linear), x_new


def plain_project_fused(x: Tensor, linear: Module) -> Tensor:
    linear = Linear.of(linear)
    return one_launch(x, None, None, linear, _threads(linear, x))[0]


plain_project2 = plain_project_fused


def plain_project(x: Tensor, linear: Module, residual: Tensor | None = None) -> Tensor:
    """A projection without a norm, on the model's route."""
    linear = Linear.of(linear)
    if linear.state.route in _ONE_LAUNCH_ROUTES:
        return _add(plain_project_fused(x, linear), residual)
    quantizer = (*linear.rotation, linear.act_eps, INV_SQRT_BLOCK, _threads(linear, x))
    return _product(x, fused_kernel().wq_plain(x, *quantizer), linear, residual)


def norm_project(x: Tensor, norm: Module, linear: Linear) -> Tensor:
    """A projection with its norm folded in, on the model's route."""
    project = rms_project_fused if linear.state.route in _ONE_LAUNCH_ROUTES else rms_project
    return project(x, norm, linear)


def oproj_project(h: Tensor, linear: Module, residual: Tensor | None = None) -> Tensor:
    linear = Linear.of(linear)
    state = linear.state
    if not state.triton_quant or "oproj" in state.wq or state.route in _ONE_LAUNCH_ROUTES:
        return plain_project(h, linear, residual)
    from orbitquant.kernels import triton_cuda  # noqa: PLC0415 - optional, and slow to import

    layer = linear.layers[0]
    packed, norms = triton_cuda.quantize_activations_packed_w4_with_triton(
        h, rotation=layer.rotation, codebook=layer.activation_codebook, eps=linear.act_eps
    )
    return _product(h, (packed, norms), linear, residual)


def down_project(gu: Tensor, linear: Module, residual: Tensor | None = None) -> Tensor:
    linear = Linear.of(linear)
    if "down" not in linear.state.wq or linear.state.route in _ONE_LAUNCH_ROUTES:
        return plain_project(kernel().swiglu(gu), linear, residual)
    quantized = fused_kernel().wq_swiglu(gu, *linear.rotation, linear.act_eps, INV_SQRT_BLOCK)
    return _product(gu, quantized, linear, residual)
