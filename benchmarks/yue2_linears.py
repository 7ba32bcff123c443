"""Times YuE2's linears and heads, ours against its peers, in µs a call.

Each graph calls one shape on enough copies of its weight to pass 400 MB, so that no cache
helps. Quantizing the input is included. `_int_mm` is favoured: it gets our quantizer, an input
that is already padded to 32 rows, and no rescaling of its result.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gpu_timing
import orbitquant_peer
import torch
import torch.nn.functional as F
from torch import Tensor

import yue2_kernels
from yue2_kernels.formats import w4a4
from yue2_kernels.formats.groups import LinearGroup

T = TypeVar("T")
LAYER = {"qkv": (4096, 2048), "o": (2048, 2048), "gate_up": (12288, 2048), "down": (2048, 6144)}
HEADS = {"semantic": (32769, 2048), "abc": (151644, 2048)}
_ROTATED_BYTES = 400e6
_PEERS = ("OrbitQuant", "gate opened", "BF16", "_int_mm")


def copies(item: T, size: int) -> list[T]:
    return [copy.deepcopy(item) for _ in range(max(math.ceil(_ROTATED_BYTES / size), 8))]


def per_call(call: Callable[[T], object], weights: Sequence[T]) -> float:
    def work() -> None:
        for weight in weights:
            call(weight)

    return gpu_timing.microseconds(gpu_timing.captured(work)) / len(weights)


def time_ours(x: Tensor, layers: list[Any]) -> float:
    first = LinearGroup(layers[0])
    quantizer = (x, None, *first.rotation, 0.0, first.act_eps, 2048**-0.5)
    weights = [LinearGroup(layer).weight for layer in layers]
    return per_call(lambda w: yue2_kernels.fused_kernel().fused_gemv(*quantizer, *w), weights)


def _time_shape(features: int, width: int, is_head: bool) -> dict[int, dict[str, float]]:
    ours = yue2_kernels.fused_kernel()
    weight = torch.randn(features, width, device="cuda", dtype=torch.bfloat16)
    layers = copies(
        w4a4.quantize(weight, {"runtime_mode": "native_packed_matmul"}, "w"), weight.numel() // 2
    )
    # Both GEMMs want a multiple of eight rows, and a careful user pads them.
    padded = F.pad(weight, (0, 0, 0, -features % 8))
    dense, int8 = (
        copies(padded, padded.nbytes),
        copies(ours.quantize_rows_int8(padded), padded.numel()),
    )

    def time_rows(rows: int) -> dict[str, float]:
        x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16)
        x32 = F.pad(x, (0, 0, 0, 32 - rows))
        times = {
            "ours": time_ours(x, layers),
            "OrbitQuant": per_call(lambda layer: layer(x), layers),
        }
        assert layers[0].last_native_w4a4_enabled
        with orbitquant_peer.gate_opened():
            times["gate opened"] = per_call(lambda layer: layer(x), layers)
        times["BF16"] = per_call(lambda w: F.linear(x, w), dense)
        times["_int_mm"] = per_call(
            lambda w: torch._int_mm(ours.quantize_rows_int8(x32)[0], w[0].t()), int8
        )
        times["4-bit floor"] = weight.numel() / 2 / gpu_timing.bytes_per_microsecond()
        if is_head:
            times["ours, INT8"] = per_call(
                lambda w: ours.gemv_w8a8(*ours.quantize_rows_int8(x), *w), int8
            )
        return times

    return {rows: time_rows(rows) for rows in (1, 2, 8)}


def _print_row(name: str, by_rows: dict[int, dict[str, float]], columns: list[str]) -> None:
    cells = [
        " / ".join(f"{times[column]:.1f}" for times in by_rows.values() if column in times)
        for column in columns
    ]
    ratios = (min(times[peer] for peer in _PEERS) / times["ours"] for times in by_rows.values())
    print(f"| {name} | {' | '.join(cells)} | {' / '.join(f'{ratio:.1f}' for ratio in ratios)} |")


@torch.no_grad()
def main() -> None:
    orbitquant_peer.provide()
    bandwidth = gpu_timing.bytes_per_microsecond() / 1e6
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth:.2f} TB/s")
    columns = ["ours", "ours, INT8", *_PEERS, "4-bit floor"]
    print(f"| µs at rows 1 / 2 / 8 | {' | '.join(columns)} | fastest peer ÷ ours |")
    layer: dict[int, dict[str, float]] = {}
    for name, shape in LAYER.items():
        by_rows = _time_shape(*shape, is_head=False)
        _print_row(name, by_rows, columns)
        for rows, times in by_rows.items():
            layer[rows] = {key: layer.get(rows, {}).get(key, 0) + t for key, t in times.items()}
    _print_row("layer", layer, columns)
    for name, shape in HEADS.items():
        _print_row(f"{name} head", _time_shape(*shape, is_head=True), columns)


if __name__ == "__main__":
    main()
