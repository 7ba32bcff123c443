"""The verdict on speed, with times that real servers took on an H200 in a noisy virtual machine."""

import random
from collections import Counter

import pytest

from enginekiln.engines import ENGINES
from enginekiln.serving.comparison.report import Limits, speed_checks
from enginekiln.serving.comparison.runs import MOST_LAUNCHES
from enginekiln.serving.comparison.slowdown import estimate
from enginekiln.serving.comparison.speed import Speed
from enginekiln.serving.settings import Settings

# Milliseconds a token. Each row is an unpatched, a harmlessly patched and an unpatched launch.
HARMLESS = [
    (1.91, 1.64, 1.75),
    (1.94, 1.79, 1.73),
    (1.87, 1.69, 1.80),
    (2.02, 1.82, 1.90),
    (1.89, 1.69, 1.99),
    (2.31, 1.84, 2.11),
    (1.75, 2.06, 1.86),
    (1.69, 2.11, 1.77),
    (1.80, 1.91, 1.96),
    (1.56, 1.84, 2.00),
]


def verdict(times):
    """The verdict on the time for a token, for launches that alternate."""
    speeds = [Speed([60.0], [time], [1000 / time]) for time in times]
    _, later, throughput = speed_checks(speeds[1::2], speeds[::2], Limits())
    assert later.slowdown == pytest.approx(throughput.slowdown)
    return later.verdict


@pytest.mark.parametrize(
    ("patched", "unpatched", "by_scipy"),
    [
        ([2.11], [1.69, 1.77], (22.0, -26.66, 102.95)),
        ([2.13, 2.2, 2.05], [1.78, 1.87, 1.9, 1.75], (16.55, 8.24, 25.5)),
        (
            [1.64, 1.79, 1.69, 1.82, 1.69, 1.84, 1.76, 2.06],
            [1.91, 1.75, 1.94, 1.73, 1.87, 1.8, 2.02, 1.9, 1.89],
            (-4.47, -10.29, 1.72),
        ),
    ],
)
def test_the_interval_is_that_of_scipys_t_test(patched, unpatched, by_scipy):
    turns = ([[time] for time in side] for side in (patched, unpatched))
    assert estimate(*turns) == pytest.approx(by_scipy, abs=0.05)


def test_noisy_launches_that_agree_by_chance_decide_nothing():
    unpatched = [[1.84, 1.91, 1.81, 1.95, 2.13], [1.73, 1.91, 2.08, 2.08, 1.91]]
    assert estimate([[2.53, 2.31, 2.31, 1.91, 2.06]], unpatched).verdict(10) == "undecided"


def test_noise_alone_fails_no_patch():
    assert "fails" not in map(verdict, HARMLESS)


def test_a_disturbed_unpatched_launch_does_not_pass_a_slow_patch():
    assert verdict([3.14, 3.23, 2.56]) == "undecided"


def test_three_launches_decide_on_a_quiet_machine():
    assert [verdict([10.0, time, 10.04]) for time in (10.1, 12.0)] == ["passes", "fails"]


@pytest.mark.parametrize(
    ("factor", "right", "wrong"), [(1.0, "passes", "fails"), (1.2, "fails", "passes")]
)
def test_launches_drawn_from_those_times_seldom_give_the_wrong_verdict(factor, right, wrong):
    choose, measured = random.Random(0).choice, [time for row in HARMLESS for time in row]

    def outcome():
        times = [choose(measured)]
        while len(times) < MOST_LAUNCHES:
            times += [choose(measured) * factor, choose(measured)]
            if (found := verdict(times)) != "undecided":
                break
        return found

    counts = Counter(outcome() for _ in range(1000))
    assert counts[right] > 850
    assert counts[wrong] < 50


@pytest.mark.parametrize(
    ("engine", "given", "added"),
    [
        ("vllm", [], ["--gpu-memory-utilization=0.4"]),
        ("vllm", ["--gpu-memory-utilization", "0.85"], ["--gpu-memory-utilization=0.4"]),
        ("vllm", ["--gpu_memory_utilization=0.1"], []),
        ("sglang", ["--mem-fraction-static", "0.8"], ["--mem-fraction-static=0.4"]),
    ],
)
def test_a_share_of_the_memory_only_ever_lowers_the_users(engine, given, added):
    settings = Settings.of(ENGINES[engine].server, None, ["model", *given], {})
    assert settings.with_memory_share(0.4).arguments == [*settings.arguments, *added]
