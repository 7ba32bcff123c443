"""Each format's error on a small trained language model, with real text. It needs no GPU.

The formats' arithmetic is done in FP32, on the model's BF16 weights. The text is the start of
Python's language reference, as the interpreter carries it. A width of 576 is padded to whole
groups with zeros.
"""

import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from yue2_kernels import reference
from yue2_kernels.formats import w4a4, w4a8
from yue2_kernels.formats.byte_rows import FP8, ByteRows
from yue2_kernels.formats.kv_cache import HEAD_DIM, HEADS, PagedCache

_WINDOWS, _WINDOW = 8, 512
Product = Callable[[Tensor], Tensor]
Format = Callable[[Tensor], Product]


def divergence(expected: Tensor, found: Tensor) -> tuple[float, float]:
    """The mean KL divergence of rows of logits, and the share whose likeliest token agrees."""
    expected, found = (x.float().log_softmax(-1) for x in (expected, found))
    mean = F.kl_div(found, expected, log_target=True, reduction="batchmean")
    return mean.item(), (expected.argmax(-1) == found.argmax(-1)).float().mean().item()


def _w4a4(weight: Tensor) -> Product:
    config = {"runtime_mode": "dequant_bf16", "activation_kernel_backend": "cpu"}
    return w4a4.quantize(weight, config, "layer")


def _w4a8(weight: Tensor) -> Product:
    padding = (0, -weight.shape[1] % w4a8.GROUP)
    quantized = w4a8.quantize(F.pad(weight, padding))
    return lambda x: w4a8.product(F.pad(x, padding), *quantized)


def _rounded_int8(x: Tensor) -> Tensor:
    values, scales = reference.quantize_rows_int8(x)
    return (values * scales[:, None]).view(x.shape)


def _w8a8(weight: Tensor) -> Product:
    rounded = _rounded_int8(weight)
    return lambda x: F.linear(_rounded_int8(x), rounded)


def _fp8(weight: Tensor) -> Product:
    layer = ByteRows([weight], FP8)

    def product(x: Tensor) -> Tensor:
        scales = x.abs().amax(-1, keepdim=True) / 448
        return layer((x / scales).to(torch.float8_e4m3fn).float() * scales)

    return product


def _int8_cache_attention(_: object, q: Tensor, *rest: Any, **__: object) -> tuple[Tensor, None]:
    _, count, length, width = rest[0].shape
    padding = (0, HEAD_DIM - width, 0, HEADS - count)
    both = [F.pad(x[0].transpose(0, 1), padding) for x in rest[:2]]
    cache = PagedCache(1, 1, length, q.device, int8=True)
    cache.write(0, 0, *both)
    cache.read(0, 0, *both)
    keys, values = (x[None, :, :count, :width].transpose(1, 2) for x in both)
    out = F.scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2), None


def _converted(model: Any, layers: Format | None, head: Format | None, *flags: str) -> Any:
    model = copy.deepcopy(model)
    linears: list[Any] = [m for m in model.model.layers.modules() if isinstance(m, nn.Linear)]
    for convert, group in ((layers, linears), (head, [model.lm_head])):
        for linear in group:
            if convert:
                linear.forward = functools.partial(convert(linear.weight))
    if "int8_embed" in flags:
        embedding = model.model.embed_tokens
        embedding.weight = nn.Parameter(_rounded_int8(embedding.weight))
    if "int8_kv" in flags:
        AttentionInterface.register("int8_kv", _int8_cache_attention)
        model.set_attn_implementation("int8_kv")
    return model


_ROWS: dict[str, tuple[Any, ...]] = {
    "exact: W4A4": (_w4a4, None),
    "fast: W4A4, INT8 head": (_w4a4, _w8a8),
    "lowmem: and INT8 embedding": (_w4a4, _w8a8, "int8_embed"),
    "turbo: W4A4, 4-bit head, INT8 embedding": (_w4a4, _w4a4, "int8_embed"),
    "w4a8: W4A8, INT8 head": (_w4a8, _w8a8),
    "w4a8_small: and INT8 embedding and cache": (_w4a8, _w8a8, "int8_embed", "int8_kv"),
    "the format of nar_fp8": (_fp8, None),
    "the format of nar_int8": (lambda weight: ByteRows([weight]), None),
}


@torch.no_grad()
def main() -> None:
    folder = Path(sys.argv[1]).parent
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    text = "\n".join(topics.values())[: 8 * _WINDOWS * _WINDOW]
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    windows = tokens[0, : _WINDOWS * _WINDOW].view(_WINDOWS, 1, _WINDOW)
    expected = [model(window).logits[0] for window in windows]
    print("| Format | KL | Top-1 agreement |")
    for name, row in _ROWS.items():
        converted = _converted(model, *row)
        found = (converted(window).logits[0] for window in windows)
        mean, agreement = torch.tensor(list(map(divergence, expected, found))).mean(0)
        print(f"| {name} | {mean:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
