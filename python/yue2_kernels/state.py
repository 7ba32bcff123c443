"""One model's settings, and how its modules get other methods."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from yue2_kernels.caches import HandOff

# YuE2's and OrbitQuant's classes are known only by their attributes.
Module = Any
MAX_ROWS = 8
# With any of these flags, our NAR stage takes the place of YuE2's.
OWN_NAR = frozenset({"kv_handoff", "nar_graph", "nar_fp8", "nar_int8", "staged"})


@dataclass
class State:
    """Shared by a model's modules. Between calls it refers to none, so they can be freed."""

    profile: str = "reference"
    fuse_rms_quant: bool = False
    route: int = 0
    virtual_threads: int | None = None
    wq: frozenset[str] = frozenset()
    triton_quant: bool = False
    epi_add: bool = False
    nar_compile: bool = False
    w8a8: bool | None = None  # None follows the process's default.
    flags: frozenset[str] = frozenset()  # Those of the mode that took effect.
    has_decoder: bool = False
    hand_offs: list[HandOff] = field(default_factory=list)  # Waiting for the NAR stage.
    # The norms of the running layer whose work the next projection takes over.
    deferring: tuple[Module, ...] = ()


def state_of(module: Module) -> State:
    """The state of a model or, once that has one, of any of its modules."""
    state: State | None = module.__dict__.get("_yue2_state")
    return state or share_state(module, State())


def share_state(module: Module, state: State) -> State:
    for part in module.modules():
        part.__dict__["_yue2_state"] = state
    return state


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda and x.dtype == torch.bfloat16 and not x.requires_grad


def decode_sized(x: Tensor, rows: int = MAX_ROWS) -> bool:
    return on_gpu(x) and 0 < x.numel() <= rows * x.shape[-1]


@functools.cache
def _subclass(base: type, methods: tuple[tuple[str, object], ...]) -> type:
    namespace = {"__module__": base.__module__, "_yue2_base": getattr(base, "_yue2_base", base)}
    return type(base.__name__, (base,), namespace | dict(methods))


def override(target: Module, **methods: object) -> None:
    """Give one object other methods. Bound methods would tie it into a reference cycle."""
    if any(getattr(type(target), name, None) is not method for name, method in methods.items()):
        target.__class__ = _subclass(target.__class__, tuple(methods.items()))


def original(target: Module, name: str = "forward") -> Module:
    """The method that `override` replaced."""
    return functools.partial(getattr(getattr(target, "_yue2_base", type(target)), name), target)
