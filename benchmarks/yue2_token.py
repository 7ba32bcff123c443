"""Times one token of a full-size YuE2 with random weights, against a BF16 peer and the floor.

The peer is favoured: it has grouped projections, our fused norm, RoPE and SwiGLU kernels, the
fastest attention that torch has for a fixed length, a head cropped to the phase, and no
sampling. Ours includes guidance and sampling. The floor is the time to read a mode's weights, its
head and its KV cache once, at the measured rate of a copy.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gpu_timing
import torch
import torch.nn.functional as F
import yue2_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from yue2.protocol import Sampling

import yue2_kernels
from yue2_kernels import vocabulary
from yue2_kernels.decode.generation import Job, SamplingDecoder
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.pipeline.conversion import convert_layers, wanted_format
from yue2_kernels.vocabulary import ABC, SEMANTIC, Phase

Case = tuple[Phase, int, int]
CASES: list[Case] = [
    *((SEMANTIC, 1, context) for context in (1024, 4096, 16384)),
    (SEMANTIC, 2, 4096),
    (ABC, 1, 1024),
]
_MODES = ("bf16", "int8", "w4a8", "w4a8_small", "fast")
_STEPS = 4
_KV_BYTES = 28 * 2 * 8 * 128 * 2
_LAYER_WEIGHTS = 28 * (4096 + 2048 + 12288 + 6144) * 2048


def _peer_token(model: Any, linears: list[list[Any]], case: Case) -> Callable[[], object]:
    phase, rows, context = case
    fast, backbone = yue2_kernels.kernel(), model.model
    caches = torch.randn(28, 2, rows, context + 1, 8, 128, device="cuda", dtype=torch.bfloat16)
    positions = torch.full((rows,), context, device="cuda")
    angles = torch.stack(backbone.rotary_emb(positions[:, None]))
    first, stop = phase.spans[0].start, phase.spans[-1].stop
    head = model.lm_head.weight[first : stop + (first - stop) % 8]

    def token() -> Tensor:
        x = backbone.embed_tokens(positions[:, None])
        for layer, cache, (qkv, o, gate_up, down) in zip(
            backbone.layers, caches, linears, strict=True
        ):
            gammas = layer.self_attn.q_norm.weight, layer.self_attn.k_norm.weight
            projected = qkv(fast.rmsnorm(x, layer.input_layernorm.weight, 1e-6))
            q = fast.qkv_decode(projected, *gammas, *angles, positions, *cache, 16, 1e-6)
            keys, values = cache.transpose(2, 3)
            h = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, enable_gqa=True)
            x = x + o(h.reshape(rows, 1, -1))
            x = x + down(
                fast.swiglu(gate_up(fast.rmsnorm(x, layer.post_attention_layernorm.weight, 1e-6)))
            )
        return F.linear(fast.rmsnorm(x, backbone.norm.weight, 1e-6), head)

    return token


def _time_peer(model: Any, linears: list[list[Any]], case: Case) -> float:
    token, times = _peer_token(model, linears, case), []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            times.append(gpu_timing.microseconds(gpu_timing.captured(token)))
    return min(times)


def time_ours(model: Any, case: Case) -> float:
    phase, rows, context = case
    prefixes = torch.randint(vocabulary.EOD, (rows, context)).tolist()
    sampling = Sampling(min_tokens=0, max_tokens=17 * _STEPS)
    job = Job(prefixes[0], sampling, 0, prefixes[-1], cfg_scale=1.5 if rows == 2 else 1)
    decoder = SamplingDecoder(model, [job], phase.name)
    decoder.start()
    time = gpu_timing.microseconds(lambda: [decoder.advance() for _ in range(_STEPS)])
    decoder.close()
    return time / _STEPS


def _floor(mode: str, case: Case) -> float:
    (phase, rows, context), flags = case, yue2_kernels.MODES[mode]
    weights = _LAYER_WEIGHTS * {"bf16": 2, "int8": 1}.get(wanted_format(flags), 0.5)
    head = phase.size * 2048 * (1 if "int8_heads" in flags else 2)
    cache = rows * context * _KV_BYTES / (2 if "int8_kv" in flags else 1)
    return (weights + head + cache) / gpu_timing.bytes_per_microsecond()


@torch.no_grad()
def main() -> None:
    bandwidth = gpu_timing.bytes_per_microsecond()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e6:.2f} TB/s")
    stock = yue2_model.random_model("cuda")
    groups = [list(HalfLayer.ar(layer).groups()) for layer in stock.model.layers]
    columns = {"BF16 peer": [f"{_time_peer(stock, groups, case):.0f}" for case in CASES]}
    for mode in _MODES:
        convert_layers(model := copy.deepcopy(stock), wanted_format(yue2_kernels.MODES[mode]))
        yue2_kernels.apply_mode(SimpleNamespace(), model, mode)
        times = {case_index: time_ours(model, case) for case_index, case in enumerate(CASES)}
        columns[mode] = [f"{t:.0f} ({t / _floor(mode, CASES[i]):.2f})" for i, t in times.items()]
    print(f"| Phase, rows, context: µs (÷ floor) | {' | '.join(columns)} |")
    for (phase, rows, context), *cells in zip(CASES, *columns.values(), strict=True):
        print(f"| {phase.name}, {rows}, {context // 1024}k | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
