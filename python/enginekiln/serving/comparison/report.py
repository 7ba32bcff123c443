"""Holds the measured differences against their limits, and formats the result of `test`."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from enginekiln.serving.comparison.answers import UNLIKE, Difference
from enginekiln.serving.comparison.slowdown import Slowdown, Verdict, estimate
from enginekiln.serving.comparison.speed import Speed
from enginekiln.serving.comparison.upstream import UpstreamResult

# By default a difference may be this many times the noise, and at least these many nats. The
# reasons are in docs/test-a-patch.md.
NOISE_FACTOR = 1.5
LEAST_LOGPROB_LIMIT = 0.04
_LEAST_PARTING_LIMIT = 2.0  # This is a maximum and no mean, so it varies more.
_UNDECIDED = (
    "Undecided: the speed varies too much. Stop other work on this machine, or raise the limit, "
    "or give --rounds 0 to leave speed out."
)


class Limits(NamedTuple):
    """The user's thresholds."""

    logprob: float | None = None  # In nats. None derives it from the noise.
    changed_replies: int | None = None  # None allows any number that part at a near tie.
    slowdown: float = 10  # In percent, of the time for a token.
    first_token_slowdown: float = 25


class AnswerCheck(NamedTuple):
    """One way in which the answers can differ."""

    name: str
    label: str
    patched: float
    noise: float
    limit: float | None

    @property
    def passes(self) -> bool:
        return self.limit is None or self.patched <= self.limit

    def cells(self) -> list[str]:
        def shown(number: float | None) -> str:
            is_count = isinstance(number, int) and self.name == "changed_replies"
            return "" if number is None else str(number) if is_count else f"{number:.4f}"

        numbers = map(shown, (self.patched, self.noise, self.limit))
        return [self.label, *numbers, "" if self.passes else "FAILS"]

    def fields(self) -> dict[str, object]:
        return {"patched": self.patched, "noise": self.noise, "limit": self.limit}


class SpeedCheck(NamedTuple):
    """One result of the benchmark, with a number for each round of each turn."""

    name: str
    label: str
    patched: list[list[float]]
    unpatched: list[list[float]]
    slowdown: Slowdown
    limit: float

    @property
    def verdict(self) -> Verdict:
        return self.slowdown.verdict(self.limit)

    @property
    def passes(self) -> bool:
        return self.verdict == "passes"

    def cells(self) -> list[str]:
        def spread(turns: list[list[float]]) -> str:
            rounds = [number for turn in turns for number in turn]
            return f"{median(rounds):.5g} ({min(rounds):.5g} to {max(rounds):.5g})"

        percents = "{:+.1f}% ({:+.0f} to {:+.0f})".format(*self.slowdown), f"{self.limit:g}%"
        remark = "" if self.passes else self.verdict.upper()
        return [self.label, spread(self.patched), spread(self.unpatched), *percents, remark]

    def fields(self) -> dict[str, object]:
        percent, *interval = self.slowdown
        rounds = {"patched": self.patched, "unpatched": self.unpatched}
        judged = {"limit": self.limit, "verdict": self.verdict}
        return rounds | {"slowdown": percent, "interval": interval} | judged


def answer_checks(found: Difference, noise: Difference, limits: Limits) -> list[AnswerCheck]:
    """Hold the patched engine's difference from the unpatched one against the limits."""

    def logprobs(name: str, label: str, patched: float, usual: float) -> AnswerCheck:
        derived = max(LEAST_LOGPROB_LIMIT, NOISE_FACTOR * usual)
        limit = derived if limits.logprob is None else limits.logprob
        return AnswerCheck(name, f"log-probabilities in {label}", patched, usual, limit)

    parting = max(_LEAST_PARTING_LIMIT, 2 * max(noise.parting, limits.logprob or 0))
    replies = found.changed, noise.changed, limits.changed_replies
    return [
        AnswerCheck("changed_replies", "greedy replies that differ", *replies),
        AnswerCheck("parting", "largest lead overturned", found.parting, noise.parting, parting),
        logprobs("prefill_logprobs", "prefill", found.prefill, noise.prefill),
        logprobs("decode_logprobs", "decoding", found.decode, noise.decode),
    ]


def speed_checks(patched: list[Speed], unpatched: list[Speed], limits: Limits) -> list[SpeedCheck]:
    """Compare the two engines' turns, each by the median of its rounds."""

    def check(name: str, label: str, limit: float, is_time: bool = True) -> SpeedCheck:
        new, old = ([getattr(turn, name) for turn in side] for side in (patched, unpatched))
        power = 1 if is_time else -1
        times = ([[number**power for number in turn] for turn in side] for side in (new, old))
        return SpeedCheck(name, label, new, old, estimate(*times), limit)

    return [
        check("first_token_ms", "first token, ms", limits.first_token_slowdown),
        check("next_token_ms", "each later token, ms", limits.slowdown),
        check("tokens_per_second", "throughput, tokens/s", limits.slowdown, is_time=False),
    ]


def _table(heading: list[str], checks: Sequence[AnswerCheck | SpeedCheck]) -> Iterator[str]:
    rows = [[*heading, ""], *(check.cells() for check in checks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""


def _upstream_lines(result: UpstreamResult) -> Iterator[str]:
    if not result.has_tests:
        yield "Upstream's tests: none ran, because this release's files have none."
    elif not result.files:
        yield "Upstream's tests: none imports a patched file, or has its name."
    else:
        yield f"Upstream's tests: {result.passed} passed in {', '.join(result.files)}"
    yield from (f"  only the patches fail {test}" for test in result.regressions)
    if count := len(result.failing_anyway):
        yield f"  {count} fail without the patches too, such as {result.failing_anyway[0]}"
    yield from (f"  {file} ran out of time: see --test-seconds" for file in result.unfinished)
    if result.left_out:
        yield f"  {len(result.left_out)} more files were not run: see --test-files"
    yield ""


class Report(NamedTuple):
    """The result of a comparison."""

    answers: Sequence[AnswerCheck] = ()
    prompts: int = 0
    speeds: Sequence[SpeedCheck] = ()
    upstream: UpstreamResult | None = None
    failure: str = ""  # Why the patched engine gave no results.
    is_side_by_side: bool = False  # Whether both servers were up while the speed was measured.

    @property
    def faults(self) -> list[str]:
        """Say in a few words each what the patches do wrong."""
        found = {
            "break the engine": self.failure,
            "change the answers": not all(check.passes for check in self.answers),
            "make it slower": any(check.verdict == "fails" for check in self.speeds),
            "fail upstream's tests": self.upstream and self.upstream.regressions,
        }
        return [fault for fault, is_found in found.items() if is_found]

    @property
    def is_undecided(self) -> bool:
        """Say whether no fault was found, but the speed varies too much to rule one out."""
        return not self.faults and not all(check.passes for check in self.speeds)

    @property
    def passes(self) -> bool:
        return not self.faults and not self.is_undecided

    def fields(self) -> dict[str, object]:
        """Return the report as `--json` prints it."""

        def by_name(checks: Sequence[AnswerCheck | SpeedCheck]) -> dict[str, object]:
            return {check.name: check.fields() | {"ok": check.passes} for check in checks}

        return {
            "ok": self.passes,
            "failure": self.failure or None,
            "prompts": self.prompts,
            "answers": by_name(self.answers),
            "speed": by_name(self.speeds),
            "side_by_side": self.is_side_by_side,
            "upstream_tests": self.upstream and self.upstream._asdict(),
        }

    def __str__(self) -> str:
        lines = [f"With the patches, {self.failure}", ""] if self.failure else []
        if self.answers:
            heading = [f"Answers to {self.prompts} prompts", "patched", "noise", "limit"]
            lines += _table(heading, self.answers)
        if any(check.name == "parting" and check.patched == UNLIKE for check in self.answers):
            lines += ["A reply has the same tokens, but another text or another end.", ""]
        if self.speeds:
            heading = ["Speed: median (range)", "patched", "unpatched", "slower by (95%)", "limit"]
            lines += _table(heading, self.speeds)
        if self.upstream:
            lines += _upstream_lines(self.upstream)
        if self.is_undecided:
            return "\n".join([*lines, _UNDECIDED])
        faults = f"Failed: the patches {', and '.join(self.faults)}."
        return "\n".join([*lines, "Passed." if self.passes else faults])
