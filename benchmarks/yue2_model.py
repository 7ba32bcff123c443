"""Builds public YuE2's own model and pipeline with random weights, for tests and benchmarks."""

import base64
import multiprocessing
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from yue2.modeling_vae import SnakeBeta, YuE2VAE, YuE2VAEConfig
from yue2.modeling_yue2 import RMSNorm, YuE2Config, YuE2ForCausalLM
from yue2.pipeline import YuE2Pipeline
from yue2.protocol import EOD


@torch.no_grad()
def random_model(device: str, **sizes: int) -> Any:
    """Make a model of full size, but for `sizes`. A layer adds about what a trained one would."""
    torch.manual_seed(0)
    with torch.device(device):
        model = YuE2ForCausalLM(YuE2Config(**sizes))
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.reset_parameters()
        elif isinstance(module, RMSNorm):
            module.weight.normal_(1, 0.1)
    # Logits with a spread of 3, so that the distribution is peaked like a trained one.
    model.lm_head.weight.normal_(std=3 * model.config.hidden_size**-0.5)
    return model.bfloat16().eval().requires_grad_(False)


@torch.no_grad()
def random_vae(**decoder: int) -> Any:
    torch.manual_seed(0)
    config = YuE2VAEConfig()
    config.decoder_config |= decoder
    vae = YuE2VAE(config, decoder_only=True)
    for module in vae.modules():
        if isinstance(module, SnakeBeta):
            module.alpha.normal_(std=0.3)
            module.beta.normal_(std=0.3)
    # Quiet enough that the pipeline clips nothing, which would hide errors.
    vae.decoder.layers[-2].weight_g *= 0.1
    return vae


def write_files(folder: Path, model: Any, vae: Any) -> None:
    """Write the folders that a pipeline loads. The tokenizer has a token for each byte."""
    for name, module in (("model", model), ("vae", vae)):
        module.config.save_pretrained(folder / name)
        save_file(module.state_dict(), folder / name / "model.safetensors", {"format": "pt"})
    words = (bytes([i]) if i < 256 else b"\xff" + i.to_bytes(3) for i in range(EOD))
    lines = (b"%s %d\n" % (base64.b64encode(word), rank) for rank, word in enumerate(words))
    (folder / "model/qwen.tiktoken").write_bytes(b"".join(lines))


def _write_full_size(folder: Path) -> None:
    write_files(folder, random_model("cuda"), random_vae())


def provide(folder: Path) -> None:
    """Write the full-size model unless it is there, in a process that frees the GPU again."""
    if not (folder / "model/qwen.tiktoken").exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_write_full_size, (folder,))


def pipeline(folder: Path, **options: object) -> Any:
    return YuE2Pipeline(folder / "model", folder / "vae", progress=False, **options)


def song(abc: int, semantic: int, /, **request: object) -> dict[str, object]:
    """Return the arguments for a song of exactly so many tokens, after a prompt of 400."""
    return {
        "style": "slow piano ballad",
        "lyrics": "la " * 84 + "l",
        "abc_sampling": {"min_tokens": abc, "max_tokens": abc},
        "semantic_sampling": {"min_tokens": semantic, "max_tokens": semantic},
    } | request
