"""Saves a pipeline's converted model, and loads it in place of converting again."""

import json
from collections.abc import Set
from pathlib import Path

import torch

from yue2_kernels.formats import saving
from yue2_kernels.formats.tiles import install_tiles, is_tiled
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.pipeline.conversion import CONVERSIONS, conversions, convert
from yue2_kernels.pipeline.upstream import stored_config, upstream_module


def _source(pipe: Pipeline) -> str:
    """Identify the BF16 files by their hashes, which the pipeline has already computed."""
    return json.dumps(pipe.weights["mot"], sort_keys=True)


def save_quantized(pipe: Pipeline, path: saving.PathLike) -> None:
    """Write the model of a pipeline in a W4A8 mode, for `accelerate(..., saved=path)`."""
    model = pipe._model
    if model is None or not is_tiled(model):
        raise ValueError("only a W4A8 model is saved; call accelerate(pipe, 'w4a8') first")
    target = Path(path).expanduser()
    # The pipeline takes every safetensors file in these folders for its own weights.
    if target.resolve().parent in (pipe.model_dir.resolve(), pipe.vae_dir.resolve()):
        raise ValueError(f"{target} would lie among YuE2's own files; choose another folder")
    saving.write(target, model, conversions(model), _source(pipe))


def load_quantized(pipe: Pipeline, path: saving.PathLike, flags: Set[str]) -> Model:
    """Load a saved model on the CPU. No BF16 weight of the original files is read."""
    if "w4a8" not in flags:
        raise ValueError("only the W4A8 modes load a saved model; leave out saved=")
    saved = saving.SavedModel.read(path)
    with torch.device("meta"):
        model: Model = upstream_module(pipe, "modeling_yue2").YuE2ForCausalLM(stored_config(pipe))
    install_tiles(model.bfloat16().eval())
    convert(model, saved.conversions)
    saved.fill(model, flags & CONVERSIONS, _source(pipe))
    return model
