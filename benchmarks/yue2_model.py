"""A YuE2 language model with random weights, with the public model's attribute names."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Config:
    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = 28
    num_attention_heads: int = 16
    num_key_value_heads: int = 8
    head_dim: int = 128
    vocab_size: int = 184704
    max_position_embeddings: int = 24576
    nar_layers: bool = False


@dataclass
class Sampling:
    temperature: float = 1.0
    top_p: float = 0.95
    top_k: int = 100
    repetition_penalty: float = 1.2
    penalty_window: int = 50
    min_tokens: int = 0
    max_tokens: int = 32


class Cache(Protocol):
    def get_seq_length(self) -> int: ...
    def update(
        self, key: Tensor, value: Tensor, layer: int, extra: None
    ) -> tuple[Tensor, Tensor]: ...


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.1 * torch.randn(width)), 1e-6

    def forward(self, x: Tensor) -> Tensor:
        mean_square = (x.float() ** 2).mean(-1, keepdim=True)
        return x * (mean_square + self.eps).rsqrt().to(x.dtype) * self.weight


class Rotary(nn.Module):
    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[..., None] * 1e6 ** -(torch.arange(64, device=positions.device) / 64)
        return angles.cos(), angles.sin()


def _rotate_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (t[:, :, None].to(x.dtype).repeat(1, 1, 1, 2) for t in (cos, sin))
    return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.num_heads, self.num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_dim = config.head_dim
        self.q_proj = _linear(config.hidden_size, self.num_heads * self.head_dim)
        self.k_proj = _linear(config.hidden_size, self.num_kv_heads * self.head_dim)
        self.v_proj = _linear(config.hidden_size, self.num_kv_heads * self.head_dim)
        self.o_proj = _linear(self.num_heads * self.head_dim, config.hidden_size)
        self.q_norm, self.k_norm = Norm(self.head_dim), Norm(self.head_dim)

    def project_qkv(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        linears = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in linears)
        return _rotate_half(self.q_norm(q), cos, sin), _rotate_half(self.k_norm(k), cos, sin), v

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None, index: int
    ) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in self.project_qkv(x, cos, sin))
        if cache is not None:
            k, v = cache.update(k, v, index, None)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1, enable_gqa=True)
        return self.o_proj(out.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.input_layernorm, self.self_attn = Norm(width), Attention(config)
        self.post_attention_layernorm, self.mlp = Norm(width), Mlp(config)
        if config.nar_layers:
            self.nar_input_layernorm, self.nar_self_attn = Norm(width), Attention(config)
            self.nar_pre_mlp_layernorm, self.nar_mlp = Norm(width), Mlp(config)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, cache: Cache | None, index: int
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, cache, index)
        return x + self.mlp(self.post_attention_layernorm(x))


class Backbone(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm, self.rotary_emb = Norm(config.hidden_size), Rotary()


class Model(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.model = config, Backbone(config)
        self.lm_head = _linear(config.hidden_size, config.vocab_size)
        # Logits with a spread of 3, so that the distribution is peaked like a trained one.
        nn.init.normal_(self.lm_head.weight, std=3 * config.hidden_size**-0.5)

    def forward(
        self,
        tokens: Tensor,
        past_key_values: Cache | None = None,
        use_cache: bool = True,
        logits_to_keep: int = 0,
    ) -> SimpleNamespace:
        seen = past_key_values.get_seq_length() if past_key_values else 0
        positions = torch.arange(seen, seen + tokens.shape[1], device=tokens.device)
        x, angles = self.model.embed_tokens(tokens), self.model.rotary_emb(positions[None])
        for index, layer in enumerate(self.model.layers):
            x = layer(x, *angles, past_key_values, index)
        return SimpleNamespace(logits=self.lm_head(self.model.norm(x)[:, -logits_to_keep:]))


def random_model(config: Config, device: str) -> Model:
    torch.manual_seed(0)
    with torch.device(device):
        return Model(config).bfloat16().eval()
