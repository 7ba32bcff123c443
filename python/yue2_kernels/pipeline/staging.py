"""Keeps only the weights of the running stage on the GPU, for small cards."""

from collections.abc import Set
from typing import Literal

import torch
from torch import Tensor, nn

from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.fused_layer import FusedLayer
from yue2_kernels.layerwise.state import state_of

Stage = Literal["tokens", "nar", "vae", "all"]
# With any of these flags, our NAR stage takes the place of YuE2's.
OWN_NAR = frozenset({"kv_handoff", "nar_graph", "nar_fp8", "nar_int8", "fp8_attention", "staged"})
_PINNED_BYTES = 2**25  # The size of one copy to the GPU.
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
    return stage in ("all", "nar" if is_nar else "tokens")


@torch.inference_mode(False)
def keep_only(model: Model, stage: Stage, device: torch.device) -> None:
    """Move a stage's weights to the GPU, and free the others there.

    Weights never change, so each one that will leave again keeps its copy on the host.
    """
    if stage == "all" and all(t.is_cuda for t in (*model.parameters(), *model.buffers())):
        return
    for module in model.modules():
        # A move in inference mode leaves buffers whose data cannot be exchanged.
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_inference():
                setattr(module, name, buffer.clone())
    tensors: dict[str, Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
    leaving = [t for name, t in tensors.items() if t.is_cuda and not _needs(stage, name)]
    for tensor in leaving:
        host = vars(tensor).pop("_yue2_host", None)
        tensor.data = tensor.data.cpu() if host is None else host
    torch.cuda.empty_cache()
    arriving = {t for name, t in tensors.items() if not t.is_cuda and _needs(stage, name)}
    # Each layer's NAR projections are grouped as they arrive, so the next reuses their memory.
    for layer in model.model.layers if arriving else ():
        _upload(layer, arriving, device, keep_host=stage != "all")
        if stage in ("nar", "all") and state_of(model).flags & OWN_NAR:
            FusedLayer(HalfLayer.nar(layer))
    _upload(model, arriving, device, keep_host=stage != "all")


def _upload(module: nn.Module, wanted: Set[Tensor], device: torch.device, keep_host: bool) -> None:
    for tensor in (*module.parameters(), *module.buffers()) if wanted else ():
        if tensor in wanted and not tensor.is_cuda:
            vars(tensor)["_yue2_host"] = tensor.data if keep_host else None
            tensor.data = _copy_to(tensor.data, device)


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory. All cores fill that, while the driver would use one."""
    out = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    sources, targets = (t.reshape(-1).split(_PINNED_BYTES // t.itemsize) for t in (tensor, out))
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source.pin_memory())
    return out
