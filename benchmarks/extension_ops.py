"""Runs a sample of vLLM's ops from the libraries in a folder, and prints JSON.

For each op: a digest of its result, and its time. Two builds cannot share a process.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from gpu_timing import captured, microseconds

# A call, and the tensor that it writes if it returns none.
Sample = tuple[Callable[[], Any], torch.Tensor | None]

_UINT4B8 = 1125899907892224  # vLLM's id for unsigned 4-bit weights with a bias of 8.
_ROWS, _WIDTH = 512, 4096
_CALLS_A_GRAPH = 20
_core, _cache, _moe = torch.ops._C, torch.ops._C_cache_ops, torch.ops._moe_C


def _randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape).to(dtype)


def _ints(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape, dtype=torch.int32)


def _writing(out: torch.Tensor, op: Callable[..., Any], *arguments: object) -> Sample:
    return lambda: op(*arguments), out


def _returning(op: Callable[..., Any], *arguments: object) -> Sample:
    return lambda: op(*arguments), None


def paged_attention() -> Sample:
    out, one = _randn(16, 32, 128), torch.ones(1)
    keys, values = _randn(512, 8, 16, 16, 8), _randn(512, 8, 128, 16)
    lengths = torch.full((16,), 512, dtype=torch.int32)
    inputs = (_randn(16, 32, 128), keys, values, 8, 0.088, _ints(512, 16, 32), lengths, 16, 512)
    return _writing(
        out, _core.paged_attention_v1, out, *inputs, None, "auto", one, one, 0, 0, 0, 64, 0
    )


def reshape_and_cache() -> Sample:
    keys, values, one = _randn(256, 16, 8, 128), _randn(256, 16, 8, 128), torch.ones(1)
    new = (_randn(4096, 8, 128), _randn(4096, 8, 128))
    slots = torch.randperm(4096)
    return _writing(
        keys, _cache.reshape_and_cache_flash, *new, keys, values, slots, "auto", one, one
    )


def _marlin(dtype: torch.dtype) -> Sample:
    weight, scales = _ints(2**31 - 1, _WIDTH // 16, _WIDTH * 2), _randn(32, _WIDTH, dtype=dtype)
    workspace = torch.zeros(1024, dtype=torch.int32)
    # Later releases dropped activation ordering.
    is_older = "g_idx" in str(_core.marlin_gemm.default._schema)
    operands = (_randn(16, _WIDTH, dtype=dtype), None, weight, None, scales)
    rest = (*[None] * (5 if is_older else 3), workspace, _UINT4B8, 16, _WIDTH, _WIDTH)
    return _returning(_core.marlin_gemm, *operands, *rest, *[True] * is_older, False, True, False)


def machete() -> Sample:
    columns = _ints(2**31 - 1, _WIDTH, _WIDTH // 8).t()
    weight = _core.machete_prepack_B(columns, torch.bfloat16, _UINT4B8, torch.bfloat16)
    operands = (_randn(_ROWS, _WIDTH), weight, _UINT4B8, None, _randn(32, _WIDTH), None, 128)
    return _returning(_core.machete_mm, *operands, None, None, None)


def rms_norm() -> Sample:
    out = _randn(_ROWS, _WIDTH)
    return _writing(out, _core.rms_norm, out, _randn(_ROWS, _WIDTH), _randn(_WIDTH), 1e-6)


def silu_and_mul() -> Sample:
    out = _randn(_ROWS, _WIDTH)
    return _writing(out, _core.silu_and_mul, out, _randn(_ROWS, 2 * _WIDTH))


def fp8_quant() -> Sample:
    out, scales = _randn(_ROWS, _WIDTH, dtype=torch.float8_e4m3fn), torch.zeros(_ROWS, 1)
    op = _core.dynamic_per_token_scaled_fp8_quant
    return _writing(out, op, out, _randn(_ROWS, _WIDTH), scales, None)


def _scaled_mm(dtype: torch.dtype) -> Sample:
    left, right = ((20 * torch.randn(rows, _WIDTH)).to(dtype) for rows in (_ROWS, _WIDTH))
    out, scales = _randn(_ROWS, _WIDTH), (torch.rand(_ROWS, 1), torch.rand(1, _WIDTH))
    return _writing(out, _core.cutlass_scaled_mm, out, left, right.t(), *scales, None)


def moe_sum() -> Sample:
    out = _randn(_ROWS, _WIDTH)
    return _writing(out, _moe.moe_sum, _randn(_ROWS, 4, _WIDTH), out)


def topk_softmax() -> Sample:
    weights, indices = torch.zeros(4096, 8), (_ints(1, 4096, 8), _ints(1, 4096, 8))
    given = (weights, *indices, torch.randn(4096, 128), True)
    optional = [None] * (len(_moe.topk_softmax.default._schema.arguments) - len(given))
    return _writing(weights, _moe.topk_softmax, *given, *optional)


def grouped_topk() -> Sample:
    scores, bias = torch.randn(4096, 256), torch.randn(256)
    return _returning(_moe.grouped_topk, scores, 8, 4, 8, True, 2.5, bias, 1)


SAMPLES: dict[str, Callable[[], Sample]] = {
    "paged_attention_v1": paged_attention,
    "reshape_and_cache_flash": reshape_and_cache,
    "marlin_gemm fp16": lambda: _marlin(torch.half),
    "marlin_gemm bf16": lambda: _marlin(torch.bfloat16),
    "machete_mm": machete,
    "rms_norm": rms_norm,
    "silu_and_mul": silu_and_mul,
    "fp8_quant": fp8_quant,
    "cutlass_scaled_mm fp8": lambda: _scaled_mm(torch.float8_e4m3fn),
    "cutlass_scaled_mm int8": lambda: _scaled_mm(torch.int8),
    "moe_sum": moe_sum,
    "topk_softmax": topk_softmax,
    "grouped_topk": grouped_topk,
}


def _measure(make: Callable[[], Sample]) -> dict[str, object]:
    torch.manual_seed(0)
    call, out = make()
    before = None if out is None else out.float().clone()
    returned = call()
    result = out if out is not None else returned[0] if isinstance(returned, tuple) else returned
    values = result.float()
    if not values.std() > 0 or (before is not None and values.equal(before)):
        raise RuntimeError("it wrote nothing")
    replay = captured(lambda: [call() for _ in range(_CALLS_A_GRAPH)])
    return {
        "digest": hashlib.sha256(values.cpu().numpy().tobytes()).hexdigest(),
        "magnitude": values.double().abs().sum().item(),
        "microseconds": microseconds(replay) / _CALLS_A_GRAPH,
    }


def main(folder: Path) -> None:
    for library in sorted(folder.rglob("*.abi3.so")):
        torch.ops.load_library(library)
    torch.set_default_device("cuda")
    results = {}
    for name, make in SAMPLES.items():
        try:
            results[name] = _measure(make)
        except (AttributeError, RuntimeError) as error:
            # Some ops exist for one architecture or release only.
            results[name] = {"error": str(error).partition("\n")[0]}
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
