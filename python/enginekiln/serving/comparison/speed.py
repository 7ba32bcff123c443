"""Measures a server's speed with the engine's own benchmark."""

import fcntl
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.engines.api import Api, Load
from enginekiln.serving.comparison.scripts import benchmark_rounds
from enginekiln.serving.environment import Environment, environments_folder
from enginekiln.serving.launch import HOST, Program, RunningServer
from enginekiln.serving.settings import Settings


class Speed(NamedTuple):
    """One launch's results, with one number for each round of the benchmark."""

    first_token_ms: list[float]  # The median time to a request's first token.
    next_token_ms: list[float]  # The median time for each later one.
    tokens_per_second: list[float]  # Of the output of all requests.


class MachineShare:
    """Keeps other tests on this machine still while one of them measures speed."""

    def __init__(self) -> None:
        (folder := environments_folder()).mkdir(parents=True, exist_ok=True)
        self._work, self._queue = ((folder / name).open("w") for name in (".work", ".queue"))

    @contextmanager
    def working(self) -> Iterator[None]:
        """Wait for those that measure or wait to. Then work beside any others that do neither."""
        with self._work, self._queue:
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._work, fcntl.LOCK_SH)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            yield

    def take_whole(self) -> None:
        """Wait until all others are still, and keep them so until the block of `working` ends."""
        fcntl.flock(self._work, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._work, fcntl.LOCK_EX)


def measure_speed(
    server: RunningServer,
    client: Environment,
    settings: Settings,
    api: Api,
    load: Load,
    rounds: int,
    share: MachineShare,
) -> Speed:
    """Run the benchmark that `client` has. A first round warms up, and does not count."""
    with tempfile.TemporaryDirectory() as name:
        results = [Path(name, f"{number}.json") for number in range(rounds + 1)]
        words = [*api.benchmark_arguments(settings.value), *load.arguments(server.url)]
        warm, go = Path(name, "warm"), Path(name, "go")
        # Each round has other prompts, so that none is in the prefix cache.
        each = [[*words, f"--seed={n}", f"{api.result_flag}={p}"] for n, p in enumerate(results)]
        task = {"modules": api.benchmark_modules, "rounds": each, "warm": str(warm), "go": str(go)}
        command = [str(client.python), benchmark_rounds.__file__, json.dumps(task)]
        program = Program(command, settings.variables(client) | _client_variables(server))
        try:
            while not warm.exists() and program.wait(0.1) is None:
                pass
            share.take_whole()
            go.touch()
            if program.wait() or not all(path.exists() for path in results):
                raise program.failure("the engine's benchmark failed")
        finally:
            program.kill()
        found = [json.loads(path.read_bytes()) for path in results[1:]]
    if any(result["completed"] != load.requests for result in found):
        raise server.failure("the server failed some requests of the benchmark")
    keys = ("median_ttft_ms", "median_tpot_ms", "output_throughput")
    return Speed(*([float(result[key]) for result in found] for key in keys))


def _client_variables(server: RunningServer) -> dict[str, str]:
    key = server.headers.get("Authorization", "").removeprefix("Bearer ")
    # The server has downloaded the tokenizer already.
    return {"HF_HUB_OFFLINE": "1", "no_proxy": HOST, "NO_PROXY": HOST, "OPENAI_API_KEY": key}
