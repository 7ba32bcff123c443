"""Holds the settings of one patched model, and replaces the methods of single objects."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from yue2_kernels.formats.kv_cache import HandOff
from yue2_kernels.interfaces import Norm

MAX_ROWS = 8


@dataclass
class State:
    """The settings that all modules of a model share.

    Between calls it refers to no module, so a model is freed without the garbage collector.
    """

    profile: str = "reference"
    fuse_rms_quant: bool = False
    route: int = 0  # See `install_fused_gemv`.
    virtual_threads: int | None = None
    wq: frozenset[str] = frozenset()  # The projections that use the `wq_*` kernels.
    epi_add: bool = False
    nar_compile: bool = False
    w8a8: bool | None = None  # None follows the process's default.
    flags: frozenset[str] = frozenset()  # The mode's flags that took effect.
    has_decoder: bool = False
    hand_offs: list[HandOff] = field(default_factory=list)  # KV caches kept for the NAR stage.
    # The norms of the running layer that are left to the next projection's kernel.
    deferred_norms: tuple[Norm, ...] = ()


def state_of(module: nn.Module) -> State:
    """Return the state of a model or, once the model has one, of any of its modules."""
    return vars(module).get("_yue2_state") or share_state(module, State())


def share_state(module: nn.Module, state: State) -> State:
    """Give `state` to a module and to all modules inside it."""
    for part in module.modules():
        vars(part)["_yue2_state"] = state
    return state


def fits_kernels(x: Tensor) -> bool:
    """Say whether x is BF16, on a GPU, and needs no gradient."""
    return x.is_cuda and x.dtype == torch.bfloat16 and not x.requires_grad


def decode_sized(x: Tensor, rows: int = MAX_ROWS) -> bool:
    """Say whether x fits the kernels and has as few rows as a decoding step."""
    return fits_kernels(x) and 0 < x.numel() <= rows * x.shape[-1]


def base_class(target: object) -> type:
    """Return the class that an object had before any `override`."""
    return getattr(target, "_yue2_base", type(target))


@functools.cache
def _subclass(base: type, methods: tuple[tuple[str, object], ...]) -> type:
    namespace = {"__module__": base.__module__, "_yue2_base": getattr(base, "_yue2_base", base)}
    return type(base.__name__, (base,), namespace | dict(methods))


def override(target: object, **methods: object) -> None:
    """Replace methods of one object, by a subclass. Bound methods would make a reference cycle."""
    if any(getattr(type(target), name, None) is not method for name, method in methods.items()):
        current: type = type(target)
        target.__class__ = _subclass(current, tuple(methods.items()))


def original(target: object, name: str = "forward") -> Callable[..., Any]:
    """Return the method that `override` replaced."""
    return functools.partial(getattr(base_class(target), name), target)
