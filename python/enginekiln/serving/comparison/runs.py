"""Launches the unpatched engine, the patched one and the unpatched one again, and asks each alike.

The patched launch is in the middle, so a machine that slowly gets faster or slower shows as noise.
While the noise leaves the speed undecided, the two engines go on taking turns.
"""

import hashlib
import os
import pickle
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import detail, say
from enginekiln.engines.api import Load
from enginekiln.serving.comparison.answers import Asked, ask, difference, noise
from enginekiln.serving.comparison.report import Limits, Report, answer_checks, speed_checks
from enginekiln.serving.comparison.slowdown import MOST_LAUNCHES
from enginekiln.serving.comparison.speed import MachineShare, Speed, measure_speed
from enginekiln.serving.comparison.upstream import run_upstream_tests
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import launched
from enginekiln.serving.settings import Settings

_STOP_SECONDS = 10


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
        settings, plan, api = self.settings, self.plan, self.settings.server.api
        assert api
        variables, share, speed = settings.variables(environment), MachineShare(), None
        with share.working(), launched(environment, settings.arguments, variables) as server:
            if key := settings.value("--api-key") or variables.get(api.key_variable):
                server.headers["Authorization"] = f"Bearer {key}"
            asked = ask(api, server.post, plan.prompts, plan.reply_length, first and first.asked)
            if plan.rounds:
                # Always the unpatched benchmark, so that no patch can change the measure itself.
                client, load = self.unpatched, plan.load
                speed = measure_speed(server, client, settings, api, load, plan.rounds, share)
            server.stop(signal.SIGINT, _STOP_SECONDS)
            detail(server.log)
        return Run(asked, speed)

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

    def _with_speeds(self, report: Report, speeds: list[Speed], first: Run) -> Report:
        """Add the checks of speed. In `speeds`, unpatched and patched launches alternate."""
        while True:
            checks = speed_checks(speeds[1::2], speeds[::2], self.plan.limits)
            report = report._replace(speeds=checks)
            if not report.is_undecided or len(speeds) >= MOST_LAUNCHES:
                return report
            say(f"Starting both engines again, as {len(speeds)} launches leave the speed undecided")
            try:
                patched = self._launch(self.patched, first)
            except InputError as error:
                return Report(failure=str(error))
            unpatched = self._launch(self.unpatched, first)
            speeds = [*speeds, *(run.speed for run in (patched, unpatched) if run.speed)]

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
            report = self._with_speeds(report, [first.speed, patched.speed, second.speed], first)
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
