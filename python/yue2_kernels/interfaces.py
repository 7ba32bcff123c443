"""Types for the parts of YuE2's model and pipeline that this package uses.

YuE2 has no annotations, and programs vendor it under other names, so its classes cannot be
imported. These classes only describe its objects, and are never instantiated.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Config(Protocol):
    """The model's sizes."""

    hidden_size: int
    num_hidden_layers: int
    vocab_size: int
    max_position_embeddings: int
    max_latent_frames: int


class Norm(nn.Module):
    """An RMS norm. The kernels call its weight gamma."""

    weight: nn.Parameter
    eps: float


class Attention(nn.Module):
    """Grouped-query attention, with the children `q_proj`, `k_proj`, `v_proj` and `o_proj`."""

    q_norm: Norm
    k_norm: Norm
    num_heads: int
    num_kv_heads: int
    head_dim: int
    project_qkv: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class Mlp(nn.Module):
    """A SwiGLU feed-forward block."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module


class Layer(nn.Module):
    """One layer. It has a set of weights for the token stages, and one for the NAR stage."""

    input_layernorm: Norm
    self_attn: Attention
    post_attention_layernorm: Norm
    mlp: Mlp
    nar_input_layernorm: Norm
    nar_self_attn: Attention
    nar_pre_mlp_layernorm: Norm
    nar_mlp: Mlp


class Backbone(nn.Module):
    """The transformer without its heads."""

    embed_tokens: nn.Embedding
    layers: Sequence[Layer]
    norm: Norm
    rotary_emb: nn.Module


class Model(nn.Module):
    """YuE2ForCausalLM."""

    config: Config
    model: Backbone
    lm_head: nn.Linear
    vae2llm: nn.Linear
    llm2vae: nn.Linear
    time_embedder: nn.Module
    latent_pos_embed: nn.Module
    _shift_t_value: Callable[[float, str, torch.dtype], Tensor]


class VaeDecoder(nn.Module):
    """A convolution, upsampling blocks, an activation, a convolution and an output function."""

    layers: Sequence[Any]


class Vae(nn.Module):
    """YuE2VAE, which turns latents into audio."""

    decoder: VaeDecoder
    decode: Callable[[Tensor], Tensor]
    decode_tiled: Callable[..., Tensor]


class Sampling(Protocol):
    """The sampling rules of one token stage."""

    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    penalty_window: int
    min_tokens: int
    max_tokens: int


class GenerationConfig(Protocol):
    """A pipeline's defaults for every stage."""

    abc: Sampling
    semantic: Sampling
    ode_steps: int
    context: int


class SongRequest(Protocol):
    """What a user asks of one song."""

    cot: str  # "off" skips the score.
    abc: str | None  # The user's own score.
    guidance: float
    seed: int


class Song(Protocol):
    """The result of calling a pipeline."""

    timing: dict[str, object]


class Progress(Protocol):
    """The progress display of one stage."""

    advance: Callable[[], None]
    update: Callable[..., None]
    finish: Callable[..., None]


class Pipeline(Protocol):
    """YuE2Pipeline."""

    device: torch.device
    model_dir: Path
    vae_dir: Path
    weights: Mapping[str, object]  # The hashes of the model's files, and of the VAE's.
    tokenizer: object
    generation_config: GenerationConfig
    vae_core_frames: int
    _model: Model | None
    _vae: Vae | None
    _load_model: Callable[..., Model]
    _request: Callable[..., SongRequest]
    _status: Callable[..., AbstractContextManager[Progress]]
