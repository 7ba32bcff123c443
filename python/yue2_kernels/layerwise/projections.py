"""The W4A4 projections of one decoding step, and the settings that choose their kernels.

Each projection takes 1 to 8 BF16 rows on a GPU, and an OrbitQuant layer or a group of them.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from yue2_kernels.formats.groups import LinearGroup
from yue2_kernels.interfaces import Model, Norm
from yue2_kernels.kernels.loading import fused_kernel, kernel, rms_kernel
from yue2_kernels.layerwise.state import State, state_of
from yue2_kernels.reference import INV_SQRT_BLOCK

Linear = nn.Module | LinearGroup
_ONE_LAUNCH_ROUTES = (1, 2)


def install_fused_gemv(
    model: Model, enabled: int = True, virtual_threads: int | None = None
) -> None:
    """Choose the route, which is the kernels that a projection runs, by the number `enabled`.

    0 is a quantizer and then the product, 1 `fused_gemv`, 2 `fused_gemv2`, and 3 `rmsquant_add`.
    """
    if enabled not in range(4):
        raise ValueError(f"enabled must be a route from 0 to 3, not {enabled!r}")
    if virtual_threads not in (None, 0, 256, 512):
        raise ValueError(f"virtual_threads must be None, 0, 256 or 512, not {virtual_threads!r}")
    state = state_of(model)
    state.route, state.virtual_threads = int(enabled), virtual_threads


def install_wq(
    model: Model, rms: bool = False, oproj: bool = False, down: bool = False
) -> dict[str, bool]:
    """Choose the `wq_*` quantizers on routes 0 and 3, and return the three settings."""
    chosen = {"rms": bool(rms), "oproj": bool(oproj), "down": bool(down)}
    state_of(model).wq = frozenset(name for name, enabled in chosen.items() if enabled)
    return chosen


def install_epi_add(model: Model, enabled: bool = True) -> None:
    """For a single row, add the residual before the product is rounded."""
    state_of(model).epi_add = bool(enabled)


def install_triton_quant(
    model: Model, names: Iterable[str] = ("self_attn.o_proj",), enabled: bool = True
) -> int:
    """Use OrbitQuant's Triton quantizer for the linears at these paths from each layer.

    Returns how many linears changed their setting. This is an experiment, and it is no faster.
    """
    paths = {names} if isinstance(names, str) else set(names)
    try:
        linears = [layer.get_submodule(path) for layer in model.model.layers for path in paths]
    except AttributeError as error:
        raise ValueError(f"names must be paths such as 'self_attn.o_proj': {error}") from None
    changed = [linear for linear in linears if _uses_triton(linear) != bool(enabled)]
    for linear in changed:
        vars(linear)["_yue2_triton"] = bool(enabled)
    return len(changed)


def _uses_triton(layer: nn.Module) -> bool:
    return vars(layer).get("_yue2_triton", False)


def _state(group: LinearGroup) -> State:
    return state_of(group.layers[0])


def _virtual_threads(group: LinearGroup, x: Tensor) -> int:
    if (chosen := _state(group).virtual_threads) is not None:
        return chosen
    return 512 if x.is_cuda and torch.cuda.get_device_capability(x.device) == (8, 9) else 256


def _product(
    x: Tensor, quantized: Iterable[Tensor], group: LinearGroup, residual: Tensor | None = None
) -> Tensor:
    """Multiply the rows of x, which are already quantized, and add the residual."""
    as_bias = _state(group).epi_add and x.numel() == x.shape[-1]
    bias = residual.reshape(-1) if as_bias and residual is not None else None
    out = fused_kernel().gemv_w4a4(*quantized, *group.weight, bias).view(*x.shape[:-1], -1)
    return out if as_bias or residual is None else residual + out


def one_launch(
    x: Tensor,
    h: Tensor | None,
    norm: Norm | None,
    group: LinearGroup,
    threads: int = 0,
    swiglu: bool = False,
) -> tuple[Tensor, Tensor]:
    """Project x + h, after `norm` if one is given, in one kernel. Also return x + h."""
    gamma, eps = (None, 0.0) if norm is None else (norm.weight.detach(), norm.eps)
    operands = (*group.rotation, eps, group.act_eps, INV_SQRT_BLOCK, *group.weight)
    out, x_new = fused_kernel().fused_gemv2(x, gamma, *operands, h, threads, swiglu)
    return out.view(*x.shape[:-1], -1), x if x_new is None else x_new


def rms_project(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """Normalize and project x, with a quantizer and then a product."""
    group = LinearGroup.of(linear)
    quantize = fused_kernel().wq_rms if "rms" in _state(group).wq else rms_kernel().rmsquant
    quantized = quantize(x, norm.weight.detach(), *group.rotation, norm.eps, group.act_eps)
    return _product(x, quantized, group)


def rms_project_fused(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """Normalize and project x in one kernel."""
    return rms_project2(x, None, norm, linear)[0]


def rms_project2(x: Tensor, h: Tensor | None, norm: Norm, linear: Linear) -> tuple[Tensor, Tensor]:
    """Normalize and project x + h in one kernel. Also return x + h."""
    return one_launch(x, h, norm, LinearGroup.of(linear))


def rms_project_add(
    x: Tensor, h: Tensor | None, norm: Norm, linear: Linear
) -> tuple[Tensor, Tensor]:
    """Normalize and project x + h in two kernels. Also return x + h."""
    if h is None:
        return rms_project(x, norm, linear), x
    group = LinearGroup.of(linear)
    quantizer = (norm.weight.detach(), *group.rotation, norm.eps, group.act_eps)
    *quantized, x_new = fused_kernel().rmsquant_add(x, h, *quantizer)
    return _product(x, quantized, group), x_new


def norm_project(x: Tensor, norm: Norm, group: LinearGroup) -> Tensor:
    """Normalize and project x, on the model's route."""
    project = rms_project_fused if _state(group).route in _ONE_LAUNCH_ROUTES else rms_project
    return project(x, norm, group)


def plain_project_fused(x: Tensor, linear: Linear, virtual_threads: int | None = None) -> Tensor:
    """Project x without a norm, in one kernel. `virtual_threads` defaults to the model's."""
    group = LinearGroup.of(linear)
    threads = _virtual_threads(group, x) if virtual_threads is None else virtual_threads
    return one_launch(x, None, None, group, threads)[0]


plain_project2 = plain_project_fused


def oproj_project(h: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
    """Project h without a norm, on the model's route, and add the residual."""
    group = LinearGroup.of(linear)
    if _state(group).route in _ONE_LAUNCH_ROUTES:
        out = plain_project_fused(h, group)
        return out if residual is None else residual + out
    if any(map(_uses_triton, group.layers)) and "oproj" not in _state(group).wq:
        from orbitquant.kernels import triton_cuda  # noqa: PLC0415 - optional, and slow to import

        layer = group.first_w4a4
        quantized = triton_cuda.quantize_activations_packed_w4_with_triton(
            h, rotation=layer.rotation, codebook=layer.activation_codebook, eps=group.act_eps
        )
    else:
        quantizer = (*group.rotation, group.act_eps, INV_SQRT_BLOCK, _virtual_threads(group, h))
        quantized = fused_kernel().wq_plain(h, *quantizer)
    return _product(h, quantized, group, residual)


def down_project(projected: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
    """Project the SwiGLU of `projected`, which holds gate and up, and add the residual."""
    group = LinearGroup.of(linear)
    if "down" not in _state(group).wq or _state(group).route in _ONE_LAUNCH_ROUTES:
        return oproj_project(kernel().swiglu(projected), group, residual)
    quantized = fused_kernel().wq_swiglu(projected, *group.rotation, group.act_eps, INV_SQRT_BLOCK)
    return _product(projected, quantized, group, residual)
