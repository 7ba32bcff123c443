"""Keeps only the weights of the running stage on the GPU, for small cards."""

from typing import Literal

import torch
from torch import Tensor

from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.state import state_of

Stage = Literal["tokens", "nar", "vae"]
# With any of these flags, our NAR stage takes the place of YuE2's.
OWN_NAR = frozenset({"kv_handoff", "nar_graph", "nar_fp8", "nar_int8", "staged"})
_NAR_PARTS = ("nar_", "llm2vae", "vae2llm", "time_embedder", "latent_pos_embed")


def with_offload(pipe: Pipeline, flags: frozenset[str]) -> frozenset[str]:
    """Add `staged` if the pipeline has `offload_ar` and the NAR stage is ours."""
    return flags | {"staged"} if getattr(pipe, "offload_ar", False) and flags & OWN_NAR else flags


def is_staged(pipe: Pipeline, model: Model) -> bool:
    """Say whether weights move by stage. The pipeline's `offload_ar` may be set at any time."""
    return "staged" in with_offload(pipe, state_of(model).flags)


def _needs(stage: Stage, name: str) -> bool:
    if name == "model.norm.weight":  # Both stages use it, and it tells where the model runs.
        return True
    is_nar = any(part.startswith(_NAR_PARTS) for part in name.split("."))
    return stage == ("nar" if is_nar else "tokens")


@torch.inference_mode(False)
def keep_only(model: Model, stage: Stage, device: torch.device) -> None:
    """Move a stage's weights to the GPU, and free the others there.

    Weights never change, so each keeps its copy on the host and is never copied back.
    """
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
