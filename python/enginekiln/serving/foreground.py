"""Runs a build's server in the foreground for `serve`, and restarts it after an edit."""

import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from enginekiln.base import reporting, subreaper
from enginekiln.base.errors import InputError, exit_code_of
from enginekiln.base.reporting import say, warn
from enginekiln.doctor.environment import find_environment
from enginekiln.doctor.examination import examine
from enginekiln.gpu.arch import Archs
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.selection import Series
from enginekiln.serving.builds import install_build, shared_environment
from enginekiln.serving.environment import Environment, reserved_environment
from enginekiln.serving.launch import HOST, Program, is_healthy, server_command
from enginekiln.serving.settings import Settings
from enginekiln.serving.watching import Watcher

_POLL_SECONDS = 0.3
_RESTART_SECONDS = 10  # How long the old server may take to end, before it is killed.


class Request(NamedTuple):
    """What to serve."""

    all_series: list[Series]
    settings: Settings


class _Signalled(BaseException):
    """Ends whatever we are doing when a signal for the server comes."""

    def __init__(self, number: int) -> None:
        self.number = number


def _handle_signals(handler: Callable[[int], object]) -> None:
    for number in subreaper.PASSED_ON:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
            signal.signal(number, lambda received, _: handler(received))


@contextmanager
def _as_our_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _run_doctor(request: Request, environment: Environment) -> None:
    """Check the environment as the launch will see it. Warn, or refuse to go on."""
    engine = request.all_series[0]
    lock = {pin.name: pin.version for pin in lock_of(engine.spec, engine.patches).runtime}
    with _as_our_variables(request.settings.variables(environment)):
        findings = list(examine(find_environment(str(environment.python)), None, lock, None))
    for finding in (finding for finding in findings if finding.level == "warning"):
        warn(f"{finding.problem}\n  Fix: {finding.fix}")
    if errors := [f"{f.problem}\n  Fix: {f.fix}" for f in findings if f.level == "error"]:
        raise InputError("\n".join(["doctor finds that the server would not work:", *errors]))


class _Session:
    """The server that runs now, and the times of the steps that led to it."""

    def __init__(self, environment: Environment, archs: Archs) -> None:
        self.environment, self.archs = environment, archs
        self.program: Program | None = None
        self._settings: Settings | None = None
        self._url = ""  # Set until the server has answered.
        self._times: dict[str, float] = {}
        self._last = time.monotonic()

    def _finished(self, step: str) -> None:
        now = time.monotonic()
        self._times[step], self._last = now - self._last, now

    def _stop(self) -> None:
        self._finished("build")
        if self.program:
            # SGLang looks for a SIGTERM only every five seconds.
            self.program.stop(signal.SIGINT, _RESTART_SECONDS)
            self.program, self._url = None, ""
            self._finished("stop")

    def update(self, request: Request) -> None:
        """Build and install, and start the server unless it runs with all that already."""
        is_first, settings = self._settings is None, request.settings
        self._times, self._last = {}, time.monotonic()
        changes = install_build(request.all_series, self.archs, self.environment, self._stop)
        if self.program and settings == self._settings:
            say("The build is the same, so the server goes on")
            return
        if not self._times:
            self._stop()
        self._finished("install")
        say(f"{self.environment.folder}: {changes}")
        if is_first:
            _run_doctor(request, self.environment)
            self._finished("doctor")
        settings.require_free_port()
        command = server_command(self.environment, settings.arguments)
        self.program = Program(command, settings.variables(self.environment), is_logged=False)
        self._settings = settings
        if (address := settings.address) and settings.value("--ssl-certfile") is None:
            host = {"0.0.0.0": HOST, "::": "::1"}.get(address[0], address[0])
            self._url = f"http://{f'[{host}]' if ':' in host else host}:{address[1]}"

    def send(self, number: int) -> None:
        if self.program:
            self.program.send(number)

    def poll(self) -> int | None:
        """Wait a moment, and report a server that has become ready. Return any exit code."""
        if not self.program:
            time.sleep(_POLL_SECONDS)
        elif (code := self.program.wait(_POLL_SECONDS)) is not None:
            self.program, self._url = None, ""
            return code
        elif self._url and is_healthy(self._url):
            self._finished("start")
            parts = ", ".join(f"{step} {seconds:.1f}" for step, seconds in self._times.items())
            say(f"Serving at {self._url} after {sum(self._times.values()):.1f} s ({parts})")
            self._url = ""
        return None


def serve(request: Request, archs: Archs, read_again: Callable[[], Request] | None = None) -> int:
    """Serve until the server ends, and return its exit code.

    With `read_again`, serve until a signal comes, and restart whenever the build's sources change.
    """
    spec = request.all_series[0].spec
    watcher = Watcher(spec) if read_again else None
    request.settings.require_free_port()
    request.settings.require_model()
    own = reserved_environment(spec.name)
    with own if watcher else shared_environment(request.all_series, archs) as environment:
        session = _Session(environment, archs)

        def interrupt(number: int) -> None:
            _handle_signals(session.send)
            raise _Signalled(number)

        try:
            _handle_signals(interrupt)
            session.update(request)
            while (code := session.poll()) is None or watcher:
                if code is not None:
                    warn(f"the server ended with code {code}. Save a file to start it again")
                if read_again and watcher and watcher.has_changed():
                    _restart(session, read_again)
            return code
        except _Signalled as signalled:
            if not session.program:
                return 128 + signalled.number
            session.program.send(signalled.number)
            return session.program.wait() or 0
        finally:
            if session.program:
                session.program.kill()


def _restart(session: _Session, read_again: Callable[[], Request]) -> None:
    def update() -> None:
        (request := read_again()).settings.require_model()
        session.update(request)

    say("A file has changed, so the engine is built again")
    if exit_code_of(update):
        state = "The server goes on with the last build" if session.program else "No server runs"
        reporting.display.say(f"{state}. Save a file to try again.")
