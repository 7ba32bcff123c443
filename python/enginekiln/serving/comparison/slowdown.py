"""Estimates how much slower one engine is than another, and judges the estimate by a limit.

The engines take turns, and each turn has one or more rounds of the benchmark. The sample is the
turns and not the rounds. A machine's speed drifts over minutes, so the rounds of one launch agree
with each other better than two launches do.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, median, variance
from typing import Literal, NamedTuple

# Student's t for a 95% interval, by the degrees of freedom: two fewer than the turns. Between two
# entries the larger value counts.
_STUDENTS_T = {1: 12.71, 3: 3.182, 5: 2.571, 7: 2.365, 9: 2.262, 11: 2.201, 13: 2.160, 15: 2.131}
_STUDENTS_T |= {18: 2.101, 38: 2.024, 78: 1.991}

Turns = Sequence[Sequence[float]]  # For each turn, the time of each round.
Verdict = Literal["passes", "fails", "undecided"]


class Slowdown(NamedTuple):
    """A slowdown in percent, with its 95% confidence interval."""

    percent: float
    low: float
    high: float

    def verdict(self, limit: float) -> Verdict:
        """Compare the estimate with a limit. It is undecided while the interval is too wide.

        The interval may overlap the limit by half the limit. With no such margin, a slowdown close
        to the limit would never be decided.
        """
        if self.percent <= limit:
            return "passes" if self.high <= 1.5 * limit else "undecided"
        return "fails" if self.low > 0.5 * limit else "undecided"


def round_spread(turns: Iterable[Sequence[float]]) -> float:
    """Return the relative standard deviation of the rounds in a turn, or 0 if each has only one."""
    variances = [variance(map(math.log, rounds)) for rounds in turns if len(rounds) > 1]
    return math.sqrt(fmean(variances or [0]))


def estimate(patched: Turns, unpatched: Turns) -> Slowdown:
    """Compare the medians of two engines' turns, by a two-sample t-test of their logarithms."""
    new, old = ([math.log(median(rounds)) for rounds in side] for side in (patched, unpatched))
    freedom = len(new) + len(old) - 2
    pooled = sum((value - fmean(side)) ** 2 for side in (new, old) for value in side) / freedom
    # A few turns can agree by chance, more closely than the noise of their rounds allows.
    pooled = max(pooled, round_spread([*patched, *unpatched]) ** 2 / len(patched[0]))
    students_t = _STUDENTS_T[max(known for known in _STUDENTS_T if known <= freedom)]
    margin = students_t * math.sqrt(pooled * (1 / len(new) + 1 / len(old)))
    middle = fmean(new) - fmean(old)
    return Slowdown(*(100 * math.expm1(middle + offset) for offset in (0, -margin, margin)))
