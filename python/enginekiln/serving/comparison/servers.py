"""Starts the servers of a comparison: one alone, or two that share the GPU."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from enginekiln.base.errors import InputError
from enginekiln.base.memory import available_gb
from enginekiln.base.reporting import detail
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import RunningServer, launched
from enginekiln.serving.settings import Settings

_STOP_SECONDS = 10


@contextmanager
def serving(environment: Environment, settings: Settings) -> Iterator[RunningServer]:
    """Start an engine, and yield its server once that takes our requests."""
    variables = settings.variables(environment)
    with launched(environment, settings.arguments, variables) as server:
        if key := settings.api_key(variables):
            server.headers["Authorization"] = f"Bearer {key}"
        yield server
        server.stop(signal.SIGINT, _STOP_SECONDS)
        detail(server.log)


@contextmanager
def serving_both(
    first: Environment, second: Environment, settings: Settings
) -> Iterator[tuple[RunningServer, RunningServer]]:
    """Start two engines, each with under half of the GPU's memory. Fail if they do not fit."""
    for_first, for_second = map(settings.with_memory_share, settings.api.memory_shares)
    free = available_gb()
    with serving(first, for_first) as first_server:
        # An engine limits only its GPU memory. Running out of RAM can freeze the machine.
        if available_gb() < 0.5 * free:
            raise InputError("the machine has too little memory for a second server")
        with serving(second, for_second) as second_server:
            yield first_server, second_server
