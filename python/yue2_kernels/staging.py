"""Keeps on the GPU only what the work at hand needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from yue2_kernels.state import OWN_NAR, Module, state_of

Stage = Literal["tokens", "nar", "vae"]
_NAR_PARTS = ("nar_", "llm2vae", "vae2llm", "time_embedder", "latent_pos_embed")


def with_offload(pipe: Module, flags: frozenset[str]) -> frozenset[str]:
    """The pipeline's own low-memory option adds `staged`, where the NAR stage is ours."""
    return flags | {"staged"} if getattr(pipe, "offload_ar", False) and flags & OWN_NAR else flags


def is_staged(pipe: Module, model: Module) -> bool:
    """The pipeline's `offload_ar` may be set at any time."""
    return "staged" in with_offload(pipe, state_of(model).flags)


def _needs(stage: Stage, name: str) -> bool:
    if name == "model.norm.weight":  # Both stages use it, and it tells where the model runs.
        return True
    is_nar = any(part.startswith(_NAR_PARTS) for part in name.split("."))
    return stage == ("nar" if is_nar else "tokens")


@torch.inference_mode(False)
def keep_only(model: Module, stage: Stage, device: torch.device) -> None:
    """Weights never change, so each keeps its copy on the host, and is never copied back."""
    for module in model.modules():
        # A move in inference mode leaves buffers whose data cannot be exchanged.
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_inference():
                setattr(module, name, buffer.clone())
    tensors: dict[str, Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
    leaving = [t for name, t in tensors.items() if t.is_cuda and not _needs(stage, name)]
    for tensor in leaving:
        host = tensor.__dict__.pop("_yue2_host", None)
        tensor.data = tensor.data.cpu() if host is None else host
    torch.cuda.empty_cache()
    for name, tensor in tensors.items():
        if not tensor.is_cuda and _needs(stage, name):
            tensor.__dict__["_yue2_host"] = tensor.data
            tensor.data = tensor.data.to(device)


@contextmanager
def visiting(module: Module, device: torch.device | None) -> Iterator[None]:
    """Bring a module to `device` to convert it there, and take the result back."""
    home = next(module.parameters()).device
    try:
        module.to(device or home)
        yield
    finally:
        module.to(home)
