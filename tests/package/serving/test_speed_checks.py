"""The verdict on speed, for milliseconds a token that real servers took on a busy H200 machine."""

import pytest

from enginekiln.serving.comparison.report import Limits, speed_checks
from enginekiln.serving.comparison.speed import Speed


@pytest.mark.parametrize(
    ("patched", "disturbed", "quiet", "passes"),
    [
        # A patch that adds a comment.
        ("2.62 2.59 2.48 2.56 2.55", "2.77 2.72 5.56 4.86 2.97", "2.61 2.43 2.48 2.69 2.53", True),
        # A patch that makes each step a fifth longer.
        ("3.07 3.23 3.30 3.76 3.22", "3.40 3.47 3.14 2.99 2.78", "2.56 2.73 2.45 2.52 2.83", False),
    ],
)
def test_a_disturbed_unpatched_launch_does_not_change_it(patched, disturbed, quiet, passes):
    def speed(text):
        times = list(map(float, text.split()))
        return Speed([60.0] * len(times), times, [1000 / time for time in times])

    for unpatched in ((disturbed, quiet), (quiet, disturbed)):
        checks = speed_checks(speed(patched), *map(speed, unpatched), Limits())
        assert [check.passes for check in checks] == [True, passes, passes]
