"""Saves a pipeline's converted model, and loads it in place of converting again."""

import json
from collections.abc import Set
from pathlib import Path

import torch

from yue2_kernels.decode.requirements import layer_format
from yue2_kernels.formats import saving
from yue2_kernels.formats.tiles import install_tiles, tile_store
from yue2_kernels.interfaces import Model, Pipeline
from yue2_kernels.layerwise.adapters import check_no_adapter
from yue2_kernels.pipeline.conversion import CONVERSIONS, conversions, convert, wanted_format
from yue2_kernels.pipeline.upstream import stored_config, upstream_module


def _source(pipe: Pipeline) -> str:
    """Identify the BF16 files by their hashes, which the pipeline has already computed."""
    return json.dumps(pipe.weights["mot"], sort_keys=True)


def save_quantized(pipe: Pipeline, path: saving.PathLike) -> None:
    """Write the model of a pipeline in an INT8 or W4A8 mode, for `accelerate(..., saved=path)`."""
    model = pipe._model
    if model is None or not tile_store(model):
        raise ValueError("call accelerate with an INT8 or W4A8 mode first; W4A4 is not saved")
    check_no_adapter(model)
    target = Path(path).expanduser()
    # The pipeline takes every safetensors file in these folders for its own weights.
    if target.resolve().parent in (pipe.model_dir.resolve(), pipe.vae_dir.resolve()):
        raise ValueError(f"{target} would lie among YuE2's own files; choose another folder")
    saving.write(target, model, conversions(model), _source(pipe))


def _check_replaceable(pipe: Pipeline, model: Model) -> None:
    """Refuse to drop a loaded model that has a LoRA, merged or not."""
    from safetensors.torch import load_file  # noqa: PLC0415 - comes with YuE2

    check_no_adapter(model)
    state = model.state_dict()
    for file in () if layer_format(model) else pipe.model_dir.glob("*.safetensors"):
        for name, stored in load_file(file).items():
            if name in state and not torch.equal(state[name].cpu(), stored.to(state[name].dtype)):
                raise ValueError(
                    f"{name} was changed after loading, as by a merged LoRA, and saved= would "
                    "drop that change; leave out saved=, or call pipe.close() first"
                )


def load_quantized(pipe: Pipeline, path: saving.PathLike, flags: Set[str]) -> Model:
    """Load a saved model on the CPU. No BF16 weight of the original files is read."""
    if (name := wanted_format(flags)) == "w4a4":
        raise ValueError("the W4A4 modes load no saved model; leave out saved=")
    if pipe._model is not None:
        _check_replaceable(pipe, pipe._model)
    saved = saving.SavedModel.read(path)
    with torch.device("meta"):
        model: Model = upstream_module(pipe, "modeling_yue2").YuE2ForCausalLM(stored_config(pipe))
    install_tiles(model.bfloat16().eval(), name)
    convert(model, flags)
    saved.fill(model, flags & CONVERSIONS, _source(pipe))
    return model
