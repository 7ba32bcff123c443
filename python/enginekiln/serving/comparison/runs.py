"""Launches the unpatched engine, the patched one and the unpatched one again, and asks each alike.

The patched launch is in the middle, so a machine that slowly gets faster or slower shows as noise.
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
from enginekiln.serving.comparison.speed import MachineShare, Speed, measure_speed
from enginekiln.serving.comparison.upstream import run_upstream_tests
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import launched
from enginekiln.serving.settings import Settings

_STOP_SECONDS = 10
_MORE_LAUNCHES = 2  # Of a patched engine that seems slower.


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
            speeds = speed_checks(patched.speed, first.speed, second.speed, plan.limits)
            for _ in range(_MORE_LAUNCHES if report.passes else 0):
                if all(check.passes for check in speeds):
                    break
                # One launch can be slow by chance, such as by the cores that it gets.
                say("Starting the patched engine again, to see whether it is always slower")
                try:
                    again = self._launch(self.patched, first).speed or patched.speed
                except InputError as error:
                    return Report(failure=str(error))
                repeated = speed_checks(again, first.speed, second.speed, plan.limits)
                pairs = zip(speeds, repeated, strict=True)
                speeds = [min(pair, key=lambda check: check.slowdown) for pair in pairs]
            report = report._replace(speeds=speeds)
        if tests:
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
