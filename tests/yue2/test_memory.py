"""What cards of each size are told about a full-size model. The GPU tests check the sums."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import yue2  # noqa: F401 - installs the wheel
from yue2.modeling_yue2 import YuE2Config
from yue2.protocol import GenerationConfig

from yue2_kernels import MODES
from yue2_kernels.pipeline import memory

GIB = 2**30
THREE_MINUTES = memory.Demand(rows=1, prefix=1900, tokens=4500, frames=4500)
LONGEST_BY_DEFAULT = memory.Demand(rows=1, prefix=4500, tokens=9000, frames=9000)


@pytest.fixture
def card(monkeypatch):
    def pipeline_on(gib, budget=24, taken=0, offload_ar=False):
        # As YuE2's pipeline does, which keeps 2 GiB from torch.
        fraction = (min(gib, budget) - 2) / gib
        free = (gib - taken - 0.6) * GIB
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, gib * GIB))
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
        for name in ("memory_allocated", "memory_reserved"):
            monkeypatch.setattr(torch.cuda, name, lambda _: 0)
        options = {"memory_budget_gib": budget, "offload_ar": offload_ar}
        return SimpleNamespace(device="cuda", generation_config=GenerationConfig(), **options)

    return pipeline_on


@pytest.fixture
def check(card):
    def on_card(gib, mode, demand, *options, **named):
        memory.check(card(gib, *options, **named), YuE2Config(), mode, demand)

    return on_card


@pytest.mark.parametrize(
    ("gib", "mode"),
    [
        (24, "bf16"),
        (16, "bf16"),
        (12, "bf16_small"),
        (10, "bf16_small"),
        (8, "int8_small"),
        (6, "int8_small"),
        (5, "w4a8_small"),
    ],
)
def test_the_default_is_the_most_exact_mode_that_fits(card, gib, mode):
    assert memory.first_that_fits(card(gib), YuE2Config(), list(MODES)) == mode


def test_a_refusal_offers_exactly_the_modes_that_pass(check):
    with pytest.raises(ValueError, match="use one of the modes") as refusal:
        check(9, "bf16", THREE_MINUTES)
    offered = re.findall(r"'(\w+)' \(", str(refusal.value))
    assert 3 < len(offered) < len(MODES) - 1
    for mode in MODES:
        with nullcontext() if mode in offered else pytest.raises(ValueError, match="needs"):
            check(9, mode, THREE_MINUTES)


@pytest.mark.parametrize(
    ("gib", "mode"),
    [(6, "w4a8_small"), (6, "int8_small"), (12, "fast"), (16, "w4a8"), (16, "w4a8_fp8")],
)
def test_the_card_that_a_mode_is_for_passes_and_a_smaller_one_does_not(check, gib, mode):
    check(gib, mode, LONGEST_BY_DEFAULT)
    with pytest.raises(ValueError, match=f"mode '{mode}' needs .* for up to 13500 tokens"):
        check(gib * 0.6, mode, LONGEST_BY_DEFAULT)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((6, "fast", memory.SHORTEST), r"'int8_small' \(\d\.\d GB\), 'w4a8_small' \S+ GB.$"),
        ((8, "w4a8", THREE_MINUTES), "'w4a8_small' .*, or lower max_tokens$"),
        ((6, "w4a8_small", THREE_MINUTES._replace(rows=8)), "; lower max_tokens or make fewer"),
        ((24, "w4a8", THREE_MINUTES, 8), "raise memory_budget_gib from 8$"),
        ((24, "w4a8", THREE_MINUTES, 24, 19), "can have 4.7; use one of the modes 'int8_small'"),
        ((3, "w4a8_small", memory.SHORTEST), "; free some, or use a larger card$"),
    ],
)
def test_a_refusal_says_what_would_fit(check, arguments, advice):
    with pytest.raises(ValueError, match=advice):
        check(*arguments)


def test_offload_ar_lets_a_mode_fit(check):
    with pytest.raises(ValueError, match="needs"):
        check(7, "fast", THREE_MINUTES)
    check(7, "fast", THREE_MINUTES, offload_ar=True)
