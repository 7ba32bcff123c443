"""Estimates how much slower one engine is than another, and judges the estimate by a limit.

The sample is the launches and not the benchmark's rounds. A machine's speed drifts over minutes,
so the rounds of one launch agree with each other much better than two launches do.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

# Student's t for a 95% interval, by the degrees of freedom: two fewer than the launches.
_STUDENTS_T = {1: 12.71, 3: 3.182, 5: 2.571, 7: 2.365, 9: 2.262, 11: 2.201, 13: 2.160, 15: 2.131}
MOST_LAUNCHES = max(_STUDENTS_T) + 2  # Of both engines together.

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


def estimate(patched: Sequence[float], unpatched: Sequence[float]) -> Slowdown:
    """Compare two engines' times, one for each launch, by a two-sample t-test of the logarithms."""
    new, old = ([math.log(time) for time in times] for times in (patched, unpatched))
    freedom = len(new) + len(old) - 2
    variance = sum((value - fmean(side)) ** 2 for side in (new, old) for value in side) / freedom
    margin = _STUDENTS_T[freedom] * math.sqrt(variance * (1 / len(new) + 1 / len(old)))
    middle = fmean(new) - fmean(old)
    return Slowdown(*(100 * math.expm1(middle + offset) for offset in (0, -margin, margin)))
