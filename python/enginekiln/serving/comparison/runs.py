"""Launches the unpatched engine, the patched one and the unpatched one again, and asks each alike.

The patched launch is in the middle, so a machine that slowly gets faster or slower shows as noise.
While the noise leaves the speed undecided, the two engines go on taking turns: round by round if
the machine is noisy and has room for both servers, and otherwise launch by launch.
"""

import hashlib
import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import detail, say
from enginekiln.engines.api import Load
from enginekiln.serving.comparison.answers import Asked, ask, difference, noise
from enginekiln.serving.comparison.machine_share import MachineShare
from enginekiln.serving.comparison.report import Limits, Report, answer_checks, speed_checks
from enginekiln.serving.comparison.servers import serving, serving_both
from enginekiln.serving.comparison.slowdown import round_spread
from enginekiln.serving.comparison.speed import Speed, started_benchmark
from enginekiln.serving.comparison.upstream import run_upstream_tests
from enginekiln.serving.environment import Environment
from enginekiln.serving.settings import Settings

MOST_LAUNCHES = 17  # Of both engines together, where only one runs at a time.
# Side by side, each engine runs this many rounds between two verdicts, and this many in all.
_BATCH_ROUNDS, _MOST_ROUNDS = 10, 60
# Rounds that vary more than this show a noisy machine. With steadier ones, the launches themselves
# may differ, and only more launches can average that out.
_NOISY_SPREAD = 0.01


class Plan(NamedTuple):
    """What to ask and measure, and how much difference to allow."""

    prompts: Sequence[str]
    reply_length: int
    load: Load
    rounds: int  # Of the benchmark. With none, speed is not compared.
    test_files: int  # How many of upstream's to run, at most.
    test_seconds: float  # For each.
    limits: Limits


class Run(NamedTuple):
    """The results of one launch."""

    asked: Asked
    speed: Speed | None


class Comparison(NamedTuple):
    """Two installed engines, and how to compare them."""

    patched: Environment
    unpatched: Environment
    settings: Settings
    plan: Plan

    def _launch(self, environment: Environment, first: Run | None) -> Run:
        settings, plan, share = self.settings, self.plan, MachineShare()
        with share.working(), serving(environment, settings) as server:
            earlier = first and first.asked
            asked = ask(settings.api, server.post, plan.prompts, plan.reply_length, earlier)
            if not plan.rounds:
                return Run(asked, None)
            # Always the unpatched benchmark, so that no patch can change the measure itself.
            with started_benchmark(self.unpatched, settings, plan.load) as benchmark:
                benchmark.warm_up(server)
                share.take_whole()
                return Run(asked, benchmark.measure(server, range(1, plan.rounds + 1)))

    def _unpatched_run(self, first: Run | None, saved: Path | None) -> Run:
        """Launch the unpatched engine, unless the folder `saved` has the results of doing so."""
        what = self.settings.arguments, self.settings.env, self.plan, bool(first)
        path = saved and saved / hashlib.sha256(repr(what).encode()).hexdigest()
        if path and path.exists():
            run: Run = pickle.loads(path.read_bytes())
            return run
        say("Starting the unpatched engine" + " again, to measure the noise" * bool(first))
        try:
            run = self._launch(self.unpatched, first)
        except InputError as error:
            raise InputError(
                f"without the patches, {error}\nIf the engine needs a patch to serve this model, "
                "give it --keep."
            ) from None
        if path:
            atomic.write_bytes(path, pickle.dumps(run))
        return run

    def _with_speed_checks(self, report: Report, turns: list[Speed]) -> Report:
        """Add the checks of speed. In `turns`, the unpatched and the patched engine alternate."""
        return report._replace(speeds=speed_checks(turns[1::2], turns[::2], self.plan.limits))

    def _side_by_side(self, report: Report) -> Report:
        """Keep both servers up and alternate their rounds, so that any drift affects both alike."""
        settings, load, share = self.settings, self.plan.load, MachineShare()
        with (
            share.working(),
            serving_both(self.unpatched, self.patched, settings) as (old, new),
            started_benchmark(self.unpatched, settings, load) as benchmark,
        ):
            benchmark.warm_up(old)
            benchmark.warm_up(new)
            share.take_whole()
            turns: list[Speed] = []
            while report.is_undecided and len(turns) < 2 * _MOST_ROUNDS:
                number = len(turns) // 2 + 1
                turns += [benchmark.measure(server, [number]) for server in (old, new)]
                if number % _BATCH_ROUNDS == 0:
                    report = self._with_speed_checks(report, turns)
        return report._replace(is_side_by_side=True)

    def _relaunch(self, report: Report, turns: list[Speed], first: Run) -> Report:
        """Launch the engines again and again, until the speed is decided."""
        while report.is_undecided and len(turns) < MOST_LAUNCHES:
            say(f"Starting both engines again, as {len(turns)} launches leave the speed undecided")
            try:
                patched = self._launch(self.patched, first)
            except InputError as error:
                return Report(failure=str(error))
            unpatched = self._launch(self.unpatched, first)
            turns = [*turns, *(run.speed for run in (patched, unpatched) if run.speed)]
            report = self._with_speed_checks(report, turns)
        return report

    def _decide_speed(self, report: Report, turns: list[Speed], first: Run) -> Report:
        """Judge the speed by the first three launches, and measure more if they do not tell."""
        report = self._with_speed_checks(report, turns)
        if report.is_undecided and round_spread(t.next_token_ms for t in turns) > _NOISY_SPREAD:
            say("Starting both engines side by side, as this machine's speed varies")
            try:
                return self._side_by_side(report)
            except InputError as error:
                detail(str(error))
                say("They do not run side by side (--verbose says why), so they go on in turn")
        return self._relaunch(report, turns, first)

    def run(self, tests: Path | None, saved: Path | None = None) -> Report:
        """Compare the engines. `tests` is what `steps.upstream_tests` has gathered, if anything.

        The unpatched engine's results are kept in the folder `saved`, for the next comparison.
        """
        plan, first = self.plan, self._unpatched_run(None, saved)
        say("Starting the patched engine")
        try:
            patched = self._launch(self.patched, first)
        except InputError as error:
            return Report(failure=str(error))
        second = self._unpatched_run(first, saved)
        changed, usual = difference(first.asked, patched.asked), noise(first.asked, second.asked)
        report = Report(answer_checks(changed, usual, plan.limits), len(plan.prompts))
        if first.speed and second.speed and patched.speed:
            report = self._decide_speed(report, [first.speed, patched.speed, second.speed], first)
        if tests and not report.failure:
            variables = {**self.settings.env, **os.environ}
            limits = plan.test_files, plan.test_seconds
            with MachineShare().working():
                found = run_upstream_tests(tests, self.patched, self.unpatched, variables, *limits)
            report = report._replace(upstream=found)
        return report


def require_comparable(settings: Settings) -> None:
    """Refuse arguments with which we could not reach the server."""
    for flag in ("--uds", "--ssl-certfile"):
        if settings.value(flag) is not None:
            raise UsageError(f"the test talks plain HTTP to a local port, so leave {flag} out.")
