"""Asks a server for greedy replies and log-probabilities, and measures how far two runs differ.

Once two greedy replies part, their later tokens cannot be compared. So every server also scores
the same texts, which are the prompts with the first run's replies. That tests prefill over the
whole length, and the replies test decoding up to the token at which they part.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

from enginekiln.base.errors import InputError
from enginekiln.engines.api import Api, Post, Reply, Token

# The difference, in nats, of two things that are nothing alike: a number and NaN, for example.
UNLIKE = 100.0
_AT_ONCE = 16
T = TypeVar("T")


class Answers(NamedTuple):
    """A server's answers to all prompts."""

    replies: list[Reply]
    scores: list[list[Token]]


class Asked(NamedTuple):
    """The answers of one launch. Batches round differently, and may use other kernels."""

    alone: Answers  # To one request at a time.
    together: Answers


class Difference(NamedTuple):
    """How far two sets of answers are apart. The first three are in nats."""

    prefill: float  # The mean difference in a scored token's log-probability.
    decode: float  # The same for the replies' tokens, up to where they part.
    # Where replies part: how much likelier the first run found its own token, at most. It is
    # near zero where rounding has only broken a tie.
    parting: float
    changed: int  # The number of replies that are not the same.

    @classmethod
    def worst(cls, differences: Sequence["Difference"]) -> "Difference":
        return cls(*map(max, zip(*differences, strict=True)))


def ask(api: Api, post: Post, prompts: Sequence[str], length: int, first: Asked | None) -> Asked:
    """Ask every prompt alone, and then all together. `first` has the replies to score."""

    def together(request: Callable[[str], T], texts: Sequence[str]) -> list[T]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(pool.map(request, texts))
        finally:  # After Ctrl-C, the requests end when the server is killed.
            pool.shutdown(wait=False, cancel_futures=True)

    def complete(prompt: str) -> Reply:
        return api.complete(post, prompt, length)

    try:
        replies = list(map(complete, prompts))
        endings = first.alone.replies if first else replies
        texts = [prompt + reply.text for prompt, reply in zip(prompts, endings, strict=True)]
        score = partial(api.score, post)
        alone = Answers(replies, list(map(score, texts)))
        return Asked(alone, Answers(together(complete, prompts), together(score, texts)))
    except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
        raise InputError(f"the server's reply has no usable log-probabilities: {error!r}") from None


def _distance(one: float | None, other: float | None) -> float:
    if one is None or other is None or math.isnan(one - other):
        return 0 if repr(one) == repr(other) else UNLIKE
    return min(abs(one - other), UNLIKE)


def _score_distances(one: list[Token], other: list[Token]) -> list[float]:
    if [token.id for token in one] != [token.id for token in other]:
        return [UNLIKE]
    return [_distance(a.logprob, b.logprob) for a, b in zip(one, other, strict=True)]


def _reply_distances(one: Reply, other: Reply) -> Iterator[float]:
    # The step at which they part counts too: the best log-probability moves little at a tie.
    for a, b in zip(one.tokens, other.tokens, strict=False):
        yield _distance(a.logprob, b.logprob)
        if a.id != b.id:
            return


def _lead_at_parting(one: Reply, other: Reply) -> float:
    for own, rival, likeliest in zip(one.tokens, other.tokens, one.alternatives, strict=False):
        if own.id != rival.id:
            # A token that is not listed is at best as likely as the last one that is.
            listed = [token.logprob for token in likeliest if token.id == rival.id]
            numbers = [token.logprob for token in likeliest if token.logprob is not None]
            return _distance(own.logprob, listed[0] if listed else min(numbers, default=None))
    # The same tokens, and yet another text or another end, is no matter of rounding.
    return 0 if (one.text, len(one.tokens)) == (other.text, len(other.tokens)) else UNLIKE


def _difference(one: Answers, other: Answers) -> Difference:
    replies = list(zip(one.replies, other.replies, strict=True))
    scores = zip(one.scores, other.scores, strict=True)
    return Difference(
        statistics.fmean([d for pair in scores for d in _score_distances(*pair)] or [0]),
        statistics.fmean([d for pair in replies for d in _reply_distances(*pair)] or [0]),
        max(_lead_at_parting(*pair) for pair in replies),
        sum(a.text != b.text for a, b in replies),
    )


def difference(one: Asked, other: Asked) -> Difference:
    """Compare two launches: like with like, and the worse of the two ways to ask."""
    return Difference.worst(list(map(_difference, one, other)))


def noise(one: Asked, other: Asked) -> Difference:
    """Measure what rounding does, from two launches of one engine.

    Those often agree to the last bit, while a harmless patch can make the compiler choose other
    kernels. So answers alone are also compared with answers in a batch, which do round differently.
    """
    return Difference.worst([_difference(a, b) for a in one for b in other])
