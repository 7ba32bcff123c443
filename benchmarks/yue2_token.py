"""Times one token of a full-size random-weight YuE2.

The peers are favoured: grouped projections, our fused norm, RoPE and SwiGLU kernels, the
fastest attention that torch has for a fixed length, a head cropped to the phase, and no
sampling. Ours includes guidance and sampling.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gpu_timing
import orbitquant_peer
import torch
import torch.nn.functional as F
import yue2_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from yue2.protocol import Sampling

import yue2_kernels
from yue2_kernels import vocabulary
from yue2_kernels.decode.generation import Job, SamplingDecoder
from yue2_kernels.formats import w4a4
from yue2_kernels.formats.groups import HalfLayer
from yue2_kernels.vocabulary import PHASES, Phase

Case = tuple[Phase, int, int]
CASES: list[Case] = list(itertools.product(PHASES[::-1], (1, 2), (1024, 4096, 16384)))
_MODES = ("w4a8", "w4a8_small", "fast", "exact", "lowmem", "turbo")
_STEPS = 4
_KV_BYTES = 28 * 2 * 8 * 128 * 2
_LAYER_BYTES = 28 * (4096 + 2048 + 12288 + 6144) * 2048 // 2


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


def _grouped_orbitquant(model: Any) -> list[list[Any]]:
    config = {"runtime_mode": "native_packed_matmul"}
    return [
        [
            w4a4.quantize(group.tensor("weight"), config, "w")
            for group in HalfLayer.ar(layer).groups()
        ]
        for layer in model.model.layers
    ]


def _time_peers() -> dict[str, list[float]]:
    model = yue2_model.random_model("cuda")
    dense: list[list[Any]] = [list(HalfLayer.ar(layer).groups()) for layer in model.model.layers]
    columns = {"BF16": [_time_peer(model, dense, case) for case in CASES]}
    packed = _grouped_orbitquant(model)
    for group in itertools.chain(*dense):
        for layer in group.layers:
            layer.weight = None
    columns["OrbitQuant"] = [_time_peer(model, packed, case) for case in CASES]
    return columns


@torch.no_grad()
def main() -> None:
    orbitquant_peer.provide()
    bandwidth = gpu_timing.bytes_per_microsecond()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e6:.2f} TB/s")
    columns = _time_peers()

    for mode in _MODES:
        model = yue2_model.random_model("cuda")
        yue2_kernels.quantize_model(model, w4a8=mode.startswith("w4a8"))
        yue2_kernels.apply_mode(SimpleNamespace(), model, mode)
        columns[mode] = [time_ours(model, case) for case in CASES]
        del model

    ratios = "4-bit floor | peer ÷ fast | peer ÷ w4a8"
    print(f"| phase, rows, context: µs | {' | '.join(columns)} | {ratios} |")
    for index, (phase, rows, context) in enumerate(CASES):
        times = {name: cells[index] for name, cells in columns.items()}
        floor = (_LAYER_BYTES + phase.size * 2048 + rows * context * _KV_BYTES) / bandwidth
        cells = " | ".join(f"{time:.0f}" for time in (*times.values(), floor))
        peer = min(times["BF16"], times["OrbitQuant"])
        gains = f"{peer / times['fast']:.2f} | {peer / times['w4a8']:.2f}"
        print(f"| {phase.name}, {rows}, {context // 1024}k | {cells} | {gains} |")


if __name__ == "__main__":
    main()
