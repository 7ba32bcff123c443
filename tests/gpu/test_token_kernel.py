"""The persistent kernel against public YuE2's own layers, in FP32 on the rounded weights."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
import yue2_model
from support.yue2 import RMS_EPS, randn, relative_error
from yue2.modeling_yue2 import StaticKVCache

import yue2_kernels as yk
from yue2_kernels.decode.token_pass import norm_weights
from yue2_kernels.formats.kv_cache import PagedCache
from yue2_kernels.formats.tiles import TiledLinear, tile_store
from yue2_kernels.pipeline.conversion import convert_layers

LAYERS, CAPACITY = 3, 9216
# Around the edges of a page, a slot, a round of the splits, and a round of a block's warps.
POSITIONS = [
    [0],
    [1100],
    [9215],
    [1, 16],
    [15, 33, 512],
    [31, 32, 513, 4200],
    [17, 63, 64, 65, 1023],
    [511, 1024, 1025, 4096, 4097, 2, 8193, 700],
]


FORMATS = ["bf16", "int8", "int8 int8_kv", "w4a8", "w4a8 int8_kv"]


@functools.cache
def models(name):
    tiled = yue2_model.random_model("cuda", num_hidden_layers=LAYERS, vocab_size=8)
    for layer in tiled.model.layers:
        # Sharp attention, so that one position too many or too few shows.
        layer.self_attn.q_norm.weight *= 3
    dense = copy.deepcopy(tiled).float()
    convert_layers(tiled, name)
    for path, module in tiled.named_modules():
        if isinstance(module, TiledLinear) and name != "bf16":
            dense.get_submodule(path).weight.copy_(module.dequantized())
    return tiled, dense


class Case:
    def __init__(self, positions, flags="w4a8"):
        self.format, int8 = flags.split()[0], "int8_kv" in flags
        self.positions, rows = torch.tensor(positions, device="cuda"), len(positions)
        self.x, self.cache = randn(rows, 2048) / 8, PagedCache(LAYERS, rows, CAPACITY, "cuda", int8)
        for layer in range(LAYERS):
            for row in range(rows):
                self.cache.write(layer, row, *randn(2, CAPACITY, 8, 128))
        model = models(self.format)[0]
        self.operands = {
            "x": self.x,
            "positions": self.positions,
            "angles": torch.stack(model.model.rotary_emb(torch.arange(CAPACITY, device="cuda"))),
            "tiles": tile_store(model).tiles,
            "gammas": norm_weights(model),
            "cache": self.cache.pages,
            "eps": RMS_EPS,
            "scratch": yk.decode_kernel().token_scratch("cuda"),
        }

    def run(self, **changes):
        return yk.decode_kernel().decode_token(**self.operands | changes)

    def contents(self, row):
        out = randn(LAYERS, 2, CAPACITY, 8, 128)
        for layer in range(LAYERS):
            self.cache.read(layer, row, *out[layer])
        return out


def expected_step(name, x, position, contents):
    backbone = models(name)[1].model
    cache = StaticKVCache(LAYERS, 1, 8, CAPACITY, 128, torch.float32, "cuda")
    for layer, pair in enumerate(contents[:, :, None, :position].transpose(3, 4)):
        cache.update(*pair, layer)
    x, angles = x.float()[None, None], backbone.rotary_emb(torch.tensor([[position]]).cuda())
    for index, layer in enumerate(backbone.layers):
        x = layer(x, *angles, cache, index)
    stored = torch.stack([torch.stack(cache.key_cache), torch.stack(cache.value_cache)], 1)
    return x[0, 0], stored[:, :, 0, :, position]


@pytest.mark.parametrize("flags", FORMATS)
@pytest.mark.parametrize("positions", POSITIONS, ids=str)
def test_a_token_is_the_models_own_and_stores_one_position(positions, flags):
    case = Case(positions, flags)
    before = [case.contents(row) for row in range(len(positions))]
    out, slack = case.run(), 0.5 if flags == "bf16" else 1
    for row, position in enumerate(positions):
        hidden, stored = expected_step(case.format, case.x[row], position, before[row])
        after = case.contents(row)
        # Eight bits of each linear's input cost 0.6%, and sharp attention multiplies that.
        assert relative_error(out[row] - case.x[row].float(), hidden - case.x[row]) < 0.08 * slack
        assert relative_error(after[0, :, position], stored[0]) < 0.015 * slack
        assert relative_error(after[:, :, position], stored) < 0.04 * slack
        after[:, :, position] = before[row][:, :, position]
        assert torch.equal(after, before[row])


@pytest.mark.parametrize("flags", FORMATS)
def test_the_bits_depend_neither_on_the_grid_nor_on_the_other_rows(flags):
    case = Case(POSITIONS[-1], flags)
    expected = case.run()
    for blocks in (128, 108, 48, 20, 7):
        assert torch.equal(case.run(max_blocks=blocks), expected)
    for rows in (slice(0, 1), slice(6, 7), slice(3, 5), slice(1, 4), slice(4, 8)):
        part = {name: case.operands[name][rows] for name in ("x", "positions", "cache")}
        for blocks in (128, 46):
            scratch = yk.decode_kernel().token_scratch("cuda")
            assert torch.equal(case.run(**part, scratch=scratch, max_blocks=blocks), expected[rows])


@pytest.mark.parametrize("flags", FORMATS)
def test_a_row_outside_the_cache_stores_nothing_and_nan_stays_in_its_row(flags):
    case = Case([-5, CAPACITY, 40, 41], flags)
    before, expected = case.cache.pages.clone(), case.run()
    assert torch.equal(case.cache.pages[:2], before[:2])
    case.x[3, 100] = torch.nan
    out = case.run()
    assert torch.equal(out[:3], expected[:3])
    assert out[3].isnan().all()


@pytest.mark.parametrize("flags", ["bf16", "int8 int8_kv", "w4a8 int8_kv"])
def test_thousands_of_launches_agree(flags):
    """Eight INT8 rows refill the ring's slots soonest, so a copy that overtakes a read shows."""
    case = Case(POSITIONS[-1], flags)
    outs = torch.stack([case.run() for _ in range(3000)])
    assert (outs == outs[0]).all()


HOG = """
import torch
x = torch.randn(4096, 4096, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


def test_a_shared_gpu_changes_no_bit():
    cases = [Case([3000]), Case([100, 2000])]
    expected, streams = [case.run() for case in cases], [torch.cuda.Stream() for _ in range(3)]
    big, found = randn(4096, 4096), [[], []]
    torch.cuda.synchronize()
    with subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE) as other_process:
        try:
            assert other_process.stdout.readline()
            for _ in range(300):
                for case, stream, outs in zip(cases, streams, found, strict=False):
                    with torch.cuda.stream(stream):
                        outs.append(case.run())
                with torch.cuda.stream(streams[-1]):
                    big @ big
            torch.cuda.synchronize()
        finally:
            other_process.kill()
    for outs, first in zip(found, expected, strict=True):
        assert (torch.stack(outs) == first).all()


def test_blocks_that_wait_in_vain_give_up_and_say_so():
    case = Case([100])
    scratch = case.operands["scratch"]
    scratch[32] = 1  # The first block then waits for another turn than the rest.
    assert case.run().isnan().all()
    assert scratch[0] == 1


@pytest.mark.parametrize(
    "name", ["x", "positions", "angles", "tiles", "gammas", "cache", "scratch"]
)
def test_a_wrong_argument_is_named(name):
    case = Case([1, 2])
    value = case.operands[name]
    for wrong in (value.cpu(), value[..., :-1].contiguous(), value.view(torch.int8)):
        with pytest.raises(RuntimeError, match=f": {name} must "):
            case.run(**{name: wrong})
