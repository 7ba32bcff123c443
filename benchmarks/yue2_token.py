"""Times one token of a full-size random-weight YuE2, and measures each mode's error.

The peers are favoured: grouped projections, our fused norm, RoPE and SwiGLU kernels, the
fastest attention that torch has for a fixed length, a head cropped to the phase, and no
sampling. Ours includes guidance and sampling.
"""

import copy
import functools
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

import yue2_kernels
from yue2_kernels import heads, vocabulary
from yue2_kernels.generation import SamplingDecoder
from yue2_kernels.profiles import groups
from yue2_kernels.vocabulary import PHASES, SEMANTIC, Phase

Case = tuple[Phase, int, int]
CASES: list[Case] = list(itertools.product(PHASES[::-1], (1, 2), (1024, 4096, 16384)))
_MODES = ("exact", "fast", "lowmem", "turbo")
_FORCED_TOKENS, _STEPS = 256, 4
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
    sampling = yue2_model.Sampling(max_tokens=17 * _STEPS)
    decoder = SamplingDecoder(model, prefixes, sampling, 0, phase.name, cfg_scale=1.5)
    decoder.start()
    torch.cuda.reset_peak_memory_stats()  # As for the peers, which have no prefill.
    time = gpu_timing.microseconds(lambda: [decoder.advance() for _ in range(_STEPS)])
    decoder.close()
    return time / _STEPS


def _column(time: Callable[[Case], float]) -> list[tuple[float, float]]:
    cells = []
    for case in CASES:
        torch.cuda.reset_peak_memory_stats()
        cells.append((time(case), torch.cuda.max_memory_allocated() / 1e9))
    return cells


def _error(expected: Tensor, found: Tensor) -> str:
    expected, found = (SEMANTIC.select(x).float().log_softmax(-1) for x in (expected, found))
    divergence = F.kl_div(found, expected, log_target=True, reduction="batchmean")
    agreement = (expected.argmax(-1) == found.argmax(-1)).float().mean()
    return f"KL {divergence:.4f}, top-1 {agreement:.1%}"


def _eager_logits(model: Any, tokens: Tensor, runtime_mode: str) -> Tensor:
    for module in model.modules():
        if hasattr(module, "runtime_mode"):
            module.runtime_mode = runtime_mode
    logits: Tensor = model(tokens[None], logits_to_keep=_FORCED_TOKENS).logits[0]
    return logits.cpu()


def _forced_logits(model: Any, tokens: Tensor) -> Tensor:
    prefix, forced = tokens[: 1 - _FORCED_TOKENS], tokens[1 - _FORCED_TOKENS :]
    decoder = yue2_kernels.GraphDecoder(model, [prefix.tolist()], _FORCED_TOKENS, phase="semantic")
    logits = [decoder.prefill().cpu(), *(decoder.step(token).cpu() for token in forced)]
    decoder.close()
    return torch.cat(logits)


def _grouped_orbitquant(model: Any) -> list[list[Any]]:
    config = {"runtime_mode": "native_packed_matmul"}
    return [
        [
            heads.quantize_w4(torch.cat([x.weight for x in group.layers]).cuda(), config, "w")
            for group in groups(layer)
        ]
        for layer in model.model.layers
    ]


def _time_peers() -> dict[str, list[tuple[float, float]]]:
    model: Any = yue2_model.random_model(yue2_model.Config(), "cuda")
    dense: list[list[Any]] = [list(groups(layer)) for layer in model.model.layers]
    columns = {"BF16": _column(functools.partial(_time_peer, model, dense))}
    packed = _grouped_orbitquant(model)
    for group in itertools.chain(*dense):
        for layer in group.layers:
            layer.weight = None
    columns["OrbitQuant"] = _column(functools.partial(_time_peer, model, packed))
    return columns


@torch.no_grad()
def main() -> None:
    orbitquant_peer.provide()
    bandwidth = gpu_timing.bytes_per_microsecond()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e6:.2f} TB/s")
    columns = _time_peers()

    base: Any = yue2_model.random_model(yue2_model.Config(), "cuda")
    for layer in base.model.layers:
        for parent in (layer.self_attn, layer.mlp):
            for name, child in list(parent.named_children()):
                if name.endswith("_proj"):
                    setattr(parent, name, heads.quantize_w4(child.weight, None, name))
    tokens = vocabulary.CODEC_OFFSET + torch.randint(
        vocabulary.CODEC_SIZE, (64 + _FORCED_TOKENS,), device="cuda"
    )
    native = _eager_logits(base, tokens, "native_packed_matmul")
    print(
        "OrbitQuant, dequant_bf16 against native:",
        _error(native, _eager_logits(base, tokens, "dequant_bf16")),
    )
    base.cpu()
    for mode in _MODES:
        model = copy.deepcopy(base).cuda()
        yue2_kernels.quantize_model(model)
        yue2_kernels.apply_mode(SimpleNamespace(), model, mode)
        print(f"{mode} against native:", _error(native, _forced_logits(model, tokens)))
        columns[mode] = _column(functools.partial(time_ours, model))
        del model

    ratios = "floor of fast | peer ÷ fast | fast ÷ floor"
    print(f"| phase, rows, context: µs (GB) | {' | '.join(columns)} | {ratios} |")
    for index, (phase, rows, context) in enumerate(CASES):
        times = {name: cells[index][0] for name, cells in columns.items()}
        floor = (_LAYER_BYTES + phase.size * 2048 + rows * context * _KV_BYTES) / bandwidth
        cells = " | ".join("{:.0f} ({:.1f})".format(*column[index]) for column in columns.values())
        gain = min(times["BF16"], times["OrbitQuant"]) / times["fast"]
        ratios = f"{floor:.0f} | {gain:.1f} | {times['fast'] / floor:.2f}"
        print(f"| {phase.name}, {rows}, {context // 1024}k | {cells} | {ratios} |")


if __name__ == "__main__":
    main()
