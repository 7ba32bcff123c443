"""Starts an engine's own server, talks to it, and leaves none of its processes behind."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from enginekiln.base import subreaper
from enginekiln.base.errors import InputError
from enginekiln.base.processes import Command
from enginekiln.serving.environment import Environment

HOST = "127.0.0.1"
_REQUEST_SECONDS = 600
_STOP_SECONDS = 60
_SHOWN_LINES = 40
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class RefusedRequestError(InputError):
    """The server is well, but does not take this request."""


class Program:
    """A program under a subreaper, which kills all that it started when it ends, or when we do.

    With `is_logged`, its output is collected in `lines`. Otherwise it goes where ours goes.
    """

    def __init__(
        self,
        command: Command,
        variables: Mapping[str, str],
        cwd: Path | None = None,
        is_logged: bool = True,
    ) -> None:
        self.started = time.monotonic()
        self.lines: list[tuple[float, str]] = []  # Each with the seconds since the launch.
        self._process = subprocess.Popen(
            [sys.executable, "-IS", subreaper.__file__, str(os.getpid()), *command],
            env={**variables, "PYTHONUNBUFFERED": "1"},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if is_logged else None,
            stderr=subprocess.STDOUT if is_logged else None,
            errors="replace",
            # So that Ctrl-C reaches it once, through us, and a kill of our group spares it.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        if self._process.stdout:
            with self._process.stdout as output:
                for line in output:
                    self.lines.append((self.seconds, line.rstrip("\n")))

    @property
    def seconds(self) -> float:
        """The time since the launch."""
        return time.monotonic() - self.started

    @property
    def log(self) -> str:
        """The output so far, with the seconds since the launch before each line."""
        return "".join(f"{seconds:6.1f}  {line}\n" for seconds, line in self.lines)

    @property
    def exit_code(self) -> int | None:
        """The exit code as a shell reports it, or None while any of its processes runs."""
        return self._process.poll()

    def processes(self) -> list[int]:
        """List the ids of the program's processes, parents first."""
        found = subreaper.children(self._process.pid)
        for process in found:
            found += subreaper.children(process)
        return found

    def send(self, number: int) -> None:
        """Send the program one of the signals in `subreaper.PASSED_ON`."""
        self._process.send_signal(number)

    def wait(self, seconds: float | None = None) -> int | None:
        """Wait until the program ends, and return its exit code, or None if the time is up."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
            self._reader.join()
        return self.exit_code

    def kill(self) -> None:
        """Kill the program's processes, and wait until they are gone and the GPU is free."""
        self._process.send_signal(subreaper.KILL_ALL)
        self.wait()

    def stop(self, number: int = signal.SIGTERM, seconds: float = _STOP_SECONDS) -> bool:
        """Ask the program to end, and say whether it did in time. If it did not, kill it."""
        self.send(number)
        has_ended = self.wait(seconds) is not None
        self.kill()
        return has_ended

    def failure(self, problem: str) -> InputError:
        """Make an error that shows the program's own: the end of its output, and of any crash."""
        lines = [line for _, line in self.lines]
        end = max(len(lines) - _SHOWN_LINES, 0)
        # A worker's error comes first. The traceback of the server that lost it says only that.
        first = next((n for n, line in enumerate(lines) if "Traceback (most" in line), end)
        cause = next((n for n in range(first, end) if "Error: " in lines[n]), None)
        earlier = [] if cause is None else [*lines[max(first, cause - 8) : cause + 1], "..."]
        return InputError("\n  ".join([f"{problem}. Its output ends:", *earlier, *lines[end:]]))


class RunningServer(Program):
    """An engine's server on a local port. `prefix` is a command that runs it, such as a sandbox."""

    def __init__(
        self,
        command: Command,
        variables: Mapping[str, str],
        port: int,
        prefix: Command = (),
        cwd: Path | None = None,
    ) -> None:
        super().__init__([*prefix, *command], variables, cwd)
        self.url, self.port, self._prefix = f"http://{HOST}:{port}", port, prefix
        self.headers = {"Content-Type": "application/json"}

    def send(self, number: int) -> None:
        # A sandbox would die of the signal, and not pass it on.
        for process in self.processes() if self._prefix else ():
            with suppress(OSError):
                program = Path(f"/proc/{process}/cmdline").read_bytes().partition(b"\0")[0]
                if os.path.basename(program).startswith(b"python"):
                    os.kill(process, number)
                    return
        super().send(number)

    def wait_until_ready(self, seconds: float | None = None) -> float:
        """Wait until the server is healthy, and return the seconds since the launch."""
        while self.wait(0.1) is None:
            if is_healthy(self.url):
                return self.seconds
            if seconds is not None and self.seconds > seconds:
                raise self.failure(f"the server did not answer within {seconds:.0f} s")
        raise self.failure(f"the server ended with code {self.exit_code} before it answered")

    def post(self, path: str, **fields: object) -> Any:  # noqa: ANN401 - JSON
        """Send a request, and return the reply. With no fields, it is a GET."""
        body = json.dumps(fields).encode() if fields else None
        request = urllib.request.Request(self.url + path, body, self.headers)
        try:
            with _DIRECT.open(request, timeout=_REQUEST_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            reply = error.read().decode(errors="replace")[:2000]
            problem = f"the server answered {path} with {error.code}: {reply}"
            raise (
                self.failure(problem) if error.code >= 500 else RefusedRequestError(problem)
            ) from None
        except (OSError, HTTPException, ValueError) as error:
            self.wait(2)  # If it has crashed, let it say why.
            raise self.failure(f"the server did not answer {path}: {error}") from None


def is_healthy(url: str) -> bool:
    """Say whether the server at this address is ready for requests."""
    with suppress(OSError, HTTPException), _DIRECT.open(f"{url}/health", timeout=30):
        return True
    return False


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def server_command(environment: Environment, arguments: Sequence[str]) -> list[str]:
    """Return the command that starts the installed engine's server."""
    server = environment.engine.server
    assert server
    program, *words = server.command
    return [str(environment.folder / "bin" / program), *words, *arguments]


@contextmanager
def started(
    command: Command, variables: Mapping[str, str], prefix: Command = (), cwd: Path | None = None
) -> Iterator[RunningServer]:
    """Start a server's command on a free local port. Whatever still runs afterwards is killed."""
    port = free_port()
    address = ["--host", HOST, "--port", str(port)]
    server = RunningServer([*command, *address], variables, port, prefix, cwd)
    try:
        yield server
    finally:
        server.kill()


@contextmanager
def launched(
    environment: Environment,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    prefix: Command = (),
    cwd: Path | None = None,
) -> Iterator[RunningServer]:
    """Start the environment's engine, and yield its server once that answers.

    `arguments` name the model too, and `variables` are all that it gets: see
    `Environment.variables`. Call `stop` in the block if the engine's exit hooks must run.
    """
    with started(server_command(environment, arguments), variables, prefix, cwd) as server:
        server.wait_until_ready()
        yield server
