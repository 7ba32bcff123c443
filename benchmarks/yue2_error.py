"""Measures each format's error on a small trained language model. It needs no GPU.

The formats' arithmetic is done in FP32, on the model's BF16 weights. The text is the start of
Python's language reference, as the interpreter carries it. Calibration never sees that text. As
for YuE2, an INT8 copy of the model samples twice as many tokens as the widest projection has
inputs. A width of 576 is padded to whole groups with zeros.
"""

import argparse
import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from yue2_kernels import reference
from yue2_kernels.formats import rotated, w4a4
from yue2_kernels.formats.byte_rows import FP8, ByteRows
from yue2_kernels.pipeline.calibration import input_moments

_WINDOWS, _WINDOW, _SAMPLES = 8, 512, 6
Product = Callable[[Tensor], Tensor]
Format = Callable[[Tensor], Product]


def divergence(expected: Tensor, found: Tensor) -> tuple[float, float]:
    """Return the mean KL divergence of rows of logits, and the share whose top token agrees."""
    expected, found = (x.double().log_softmax(-1) for x in (expected, found))
    mean = F.kl_div(found, expected, log_target=True, reduction="batchmean")
    return mean.item(), (expected.argmax(-1) == found.argmax(-1)).float().mean().item()


def _padded(x: Tensor, dimensions: int = 1) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % rotated.GROUP) * dimensions)


def _rounded_int8(x: Tensor) -> Tensor:
    values, scales = reference.quantize_rows_int8(x)
    return (values * scales[:, None]).view(x.shape)


def _token_kernel(quantized: rotated.Quantized) -> Product:
    weight = (quantized.levels * quantized.scales.float()[..., None]).flatten(1)
    return lambda x: F.linear(_rounded_int8(rotated.rotate(_padded(x))).flatten(-2), weight)


def _int8(weight: Tensor) -> Product:
    return _token_kernel(rotated.quantize_int8(_padded(weight)))


def _w4a8(weight: Tensor, moments: Tensor | None = None) -> Product:
    padded = None if moments is None else _padded(moments, 2)
    return _token_kernel(rotated.quantize_int4(_padded(weight), padded))


def _w4a4(weight: Tensor) -> Product:
    config = {"runtime_mode": "dequant_bf16", "activation_kernel_backend": "cpu"}
    return w4a4.quantize(weight, config, "layer")


def _w8a8(weight: Tensor) -> Product:
    rounded = _rounded_int8(weight)
    return lambda x: F.linear(_rounded_int8(x), rounded)


def _fp8(weight: Tensor) -> Product:
    layer = ByteRows([weight], FP8)

    def product(x: Tensor) -> Tensor:
        scales = x.abs().amax(-1, keepdim=True) / 448
        return layer((x / scales).to(FP8).float() * scales)

    return product


def _int8_cache(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    q, keys = (rotated.rotate(_padded(x))[..., 0, :] / rotated.GROUP**0.5 for x in (q, keys))
    keys, values, scale = _rounded_int8(keys), _rounded_int8(values), values.shape[-1] ** -0.5
    return F.scaled_dot_product_attention(q, keys, values, is_causal=True, scale=scale)


def _fp8_attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Round as `attend_fp8` does, in tiles of 128 keys, but under a causal mask."""
    q, keys = (rotated.rotate(_padded(x))[..., 0, :] / rotated.GROUP**0.5 for x in (q, keys))
    keys = _rounded_int8(keys.reshape(-1, 128 * rotated.GROUP)).view(keys.shape)
    tiles = values.unflatten(-2, (-1, 128))
    scales = tiles.abs().amax((-1, -2), keepdim=True) / 448
    values = ((tiles / scales).to(FP8).float() * scales).flatten(-3, -2)
    scores = _rounded_int8(q) @ keys.mT * values.shape[-1] ** -0.5
    scores = (scores + torch.full_like(scores, -1e4).triu(1)).unflatten(-1, (-1, 128))
    top = scores.amax(-1, keepdim=True)
    codes = ((scores - top) * 8 / torch.tensor(2.0).log() + 126).round().clamp_min(0)
    weights = (codes.byte().view(FP8).float() * top.softmax(-2)).flatten(-2)
    return weights @ values / weights.sum(-1, keepdim=True)


class Row(NamedTuple):
    """The formats of a row of the table. None leaves a part as it is."""

    layers: Callable[..., Product] | None
    head: Format | None = None
    int8_embed: bool = False
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    calibrated: bool = False


_ROWS = {
    "w4a8": Row(_w4a8, _w8a8, calibrated=True),
    "int8": Row(_int8, _w8a8),
    "int8_small": Row(_int8, _w8a8, True, _int8_cache),
    "w4a8_small": Row(_w4a8, _w8a8, True, _int8_cache, calibrated=True),
    "w4a8 without calibration": Row(_w4a8, _w8a8),
    "fp8_attention": Row(None, attention=_fp8_attention),
    "nar_fp8": Row(_fp8),
    "nar_int8": Row(lambda weight: ByteRows([weight])),
    "exact": Row(_w4a4),
    "fast": Row(_w4a4, _w8a8),
    "lowmem": Row(_w4a4, _w8a8, True),
    "turbo": Row(_w4a4, _w4a4, True),
}


def _linears(model: Any) -> list[nn.Linear]:
    return [module for module in model.model.layers.modules() if isinstance(module, nn.Linear)]


def _converted(model: Any, row: Row, moments: Mapping[int, Tensor]) -> Any:
    model = copy.deepcopy(model)
    for index, linear in enumerate(_linears(model)):
        if row.layers:
            given = [moments[index]] if row.calibrated else []
            vars(linear)["forward"] = row.layers(linear.weight, *given)
    if row.head:
        vars(model.lm_head)["forward"] = row.head(model.lm_head.weight)
    if row.int8_embed:
        embedding = model.model.embed_tokens
        embedding.weight = nn.Parameter(_rounded_int8(embedding.weight))
    if attention := row.attention:

        def attend(_: object, q: Tensor, *rest: Tensor, **__: object) -> tuple[Tensor, None]:
            keys, values = (x.repeat_interleave(len(q[0]) // len(x[0]), 1) for x in rest[:2])
            return attention(q, keys, values).transpose(1, 2), None

        AttentionInterface.register(attention.__name__, attend)
        model.set_attn_implementation(attention.__name__)
    return model


def _sample(model: Any) -> Tensor:
    """Let the model write documents of its own, each from the end-of-text token."""
    torch.manual_seed(0)
    tokens, cache = [torch.zeros(_SAMPLES, 1, dtype=torch.int64)], None
    while len(tokens) < _WINDOW:
        out = model(tokens[-1], past_key_values=cache, use_cache=True)
        tokens.append(out.logits[:, -1].softmax(-1).multinomial(1))
        cache = out.past_key_values
    return torch.cat(tokens, 1)


def _calibrate(model: Any) -> dict[int, Tensor]:
    samples = _sample(_converted(model, _ROWS["int8"], {}))

    def run() -> None:
        for row in samples:
            model.model(row[None], use_cache=False)

    return dict(enumerate(input_moments(_linears(model), run)))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the config.json in the model's folder")
    parser.add_argument("rows", nargs="*", default=_ROWS)
    options = parser.parse_args()
    folder = options.config.parent
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    text = "\n".join(topics.values())[: 8 * _WINDOWS * _WINDOW]
    tokens = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    windows = tokens[0, : _WINDOWS * _WINDOW].view(_WINDOWS, 1, _WINDOW)
    expected = [model(window).logits[0] for window in windows]
    moments = _calibrate(model) if any(_ROWS[name].calibrated for name in options.rows) else {}
    print("| Mode or flag | KL | Top-1 agreement |")
    for name in options.rows:
        converted = _converted(model, _ROWS[name], moments)
        found = (converted(window).logits[0] for window in windows)
        mean, agreement = torch.tensor(list(map(divergence, expected, found))).mean(0)
        print(f"| {name} | {mean:.4f} | {agreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
