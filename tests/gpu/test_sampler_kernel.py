"""The sampler's draws against the distribution that public YuE2's rules give, by sorting."""

import pytest
import torch
from support.yue2 import randn

from yue2_kernels import decode_kernel

RULES = {
    "first_token": 1000,
    "end_index": 0,
    "end_token": 7,
    "guidance": 1.5,
    "temperature": 1.0,
    "top_k": 100,
    "top_p": 0.95,
    "penalty": 1.2,
    "window": 3,
    "min_tokens": 0,
    "legacy": False,
}
DRAWS = 4000


def distribution(logits, past, rules):
    scores = (
        logits[0] if len(logits) == 1 else logits[1] + rules["guidance"] * (logits[0] - logits[1])
    )
    scores = scores.clone() if rules["legacy"] else scores.float()
    if len(past) < rules["min_tokens"]:
        scores[0] = -torch.inf
    counts = torch.bincount(past[-rules["window"] :], minlength=len(scores)).to(scores.dtype)
    factor = rules["penalty"] ** counts
    scores = torch.where(scores < 0, scores * factor, scores / factor)
    if rules["temperature"] == 0:
        return (torch.arange(len(scores), device="cuda") == scores.argmax()).double()
    ordered, order = (scores / rules["temperature"]).double().sort(descending=True, stable=True)
    ordered[ordered < ordered[min(rules["top_k"], len(ordered)) - 1]] = -torch.inf
    mass_before = ordered.softmax(0).cumsum(0) - ordered.softmax(0)
    dropped = (mass_before > rules["top_p"]) & (rules["top_p"] < 1)
    dropped[: 3 if rules["legacy"] else 1] = False
    return torch.zeros_like(ordered).scatter(
        0, order, ordered.masked_fill(dropped, -torch.inf).softmax(0)
    )


def draw(logits, past, rules, seeds):
    """One draw a seed, all after the same past, as indices."""
    history = torch.cat([torch.where(past == 0, 7, past + 1000), past.new_zeros(1)])
    steps, tokens = past.new_full((len(seeds), 1), len(past)), past.new_zeros(len(seeds), 1)
    for seed, step, token in zip(seeds, steps, tokens, strict=True):
        decode_kernel().sample(logits, step, history, token, seed=seed, **rules)
    assert (steps == len(past) + 1).all()
    assert history[-1] == tokens[-1]
    return torch.where(tokens == 7, 0, tokens - 1000).flatten()


@pytest.mark.parametrize(
    ("rows", "count", "changes"),
    [
        (1, 32769, {}),
        (2, 32769, {"min_tokens": 9}),
        (1, 151644, {"temperature": 0.7, "top_p": 0.9, "top_k": 30, "penalty": 1.005}),
        (2, 32769, {"legacy": True, "top_p": 0.01, "guidance": 1.01}),
        (1, 32769, {"temperature": 0}),
        (1, 32769, {"top_k": 1}),
        (1, 3000, {"top_k": 10**6, "top_p": 1.0}),
        (1, 5000, {"top_k": 700, "top_p": 0.8, "temperature": 2.0}),
    ],
    ids=str,
)
def test_draws_follow_the_reference(rows, count, changes):
    rules, logits = RULES | changes, 2 * randn(rows, count + 7)[:, :count]
    logits[:, 0] = logits.max()
    best = logits[0].topk(4).indices
    past = best[torch.tensor([0, 1, 2, 2])]
    expected = distribution(logits, past, rules) * DRAWS
    seen = torch.bincount(draw(logits, past, rules, range(DRAWS)), minlength=count)
    assert not seen[expected == 0].any()
    # Pearson's test, with the rare tokens pooled, at five standard deviations.
    common = expected >= 5
    seen, expected = (torch.cat([t[common], t[~common].sum()[None]]) for t in (seen, expected))
    statistic = ((seen - expected) ** 2 / expected.clamp_min(1)).sum()
    assert statistic < len(expected) + 5 * (2 * len(expected)) ** 0.5


def test_top_p_cuts_inside_a_tie_by_index():
    logits, past = (
        torch.zeros(1, 1000, device="cuda").bfloat16(),
        torch.tensor([999], device="cuda"),
    )
    drawn = draw(logits, past, RULES | {"top_k": 3, "top_p": 0.0095}, range(300))
    assert drawn.unique().tolist() == list(range(10))


def test_no_finite_logit_is_reported():
    step, history, token = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(3))
    decode_kernel().sample(randn(1, 500) * torch.nan, step, history, token, seed=0, **RULES)
    assert (history.item(), token.item()) == (-1, 7)
