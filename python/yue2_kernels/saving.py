"""A converted W4A8 model as one safetensors file."""

import json
import os
import tempfile
from collections.abc import Set
from pathlib import Path

import torch

from yue2_kernels import modes
from yue2_kernels.public import public_module, stored_config
from yue2_kernels.state import Module
from yue2_kernels.tiles import install_tiles, is_tiled

_FORMAT = "yue2_kernels 1"


def _source(pipe: Module) -> str:
    """The hashes of the BF16 files, which the pipeline has worked out already."""
    return json.dumps(pipe.weights["mot"], sort_keys=True)


def save_quantized(pipe: Module, path: str | os.PathLike[str]) -> None:
    """Write the model of a pipeline in a W4A8 mode, for `accelerate(..., saved=path)`."""
    from safetensors import SafetensorError  # noqa: PLC0415 - comes with YuE2
    from safetensors.torch import save_file  # noqa: PLC0415

    model = pipe._model
    if model is None or not is_tiled(model):
        raise ValueError("only a W4A8 model is saved; call accelerate(pipe, 'w4a8') first")
    target = Path(path).expanduser()
    # The pipeline takes every safetensors file in these folders for its own weights.
    if target.resolve().parent in (pipe.model_dir.resolve(), pipe.vae_dir.resolve()):
        raise ValueError(f"{target} would lie among YuE2's own files; choose another folder")
    conversions = " ".join(sorted(modes.conversions(model)))
    metadata = {"format": _FORMAT, "conversions": conversions, "source": _source(pipe)}
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            tensors = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
            save_file(tensors, whole := Path(scratch, "whole"), metadata)
            whole.replace(target)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot write {target}: {reason}; choose another place") from None


def load_quantized(pipe: Module, path: str | os.PathLike[str], flags: Set[str]) -> Module:
    """The model, on the CPU. No BF16 weight of the original files is read."""
    from safetensors import SafetensorError, safe_open  # noqa: PLC0415 - comes with YuE2

    def refusal(reason: str) -> ValueError:
        return ValueError(f"{path} {reason}; leave out saved=, and write it with save_quantized")

    if "w4a8" not in flags:
        raise ValueError("only the W4A8 modes load a saved model; leave out saved=")
    try:
        with safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            if (found := metadata.get("format")) != _FORMAT:
                raise refusal(f"has the format {found!r}, not {_FORMAT!r}")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise refusal(f"cannot be read ({error})") from None
    held, wanted = set(metadata.get("conversions", "").split()), flags & modes.CONVERSIONS
    if held != wanted:
        raise refusal(f"holds {sorted(held)}, and this mode needs {sorted(wanted)}")

    with torch.device("meta"):
        model = public_module(pipe, "modeling_yue2").YuE2ForCausalLM(stored_config(pipe))
    install_tiles(model.bfloat16().eval())
    modes.convert(model, wanted)
    expected = model.state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        ours, theirs = (
            f"{source[name].dtype} {list(source[name].shape)}" if name in source else "nothing"
            for source in (expected, tensors)
        )
        if ours != theirs:
            raise refusal(f"has {theirs} for {name}, where this model has {ours}")
    if metadata.get("source") != _source(pipe):
        raise refusal(f"was made from other weights than those in {pipe.model_dir}")
    model.load_state_dict(tensors, assign=True)
    return model
