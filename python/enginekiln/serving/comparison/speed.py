"""Measures a server's speed with the engine's own benchmark."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.engines.api import Load
from enginekiln.serving.comparison.scripts import benchmark_rounds
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import HOST, Program, RunningServer
from enginekiln.serving.settings import Settings

_RESULT_KEYS = ("median_ttft_ms", "median_tpot_ms", "output_throughput")  # As in `Speed`.


class Speed(NamedTuple):
    """The results of one engine's turn, with one number for each round of the benchmark."""

    first_token_ms: list[float]  # The median time to a request's first token.
    next_token_ms: list[float]  # The median time for each later one.
    tokens_per_second: list[float]  # Of the output of all requests.


class Benchmark:
    """The engine's benchmark as a running program, which sends requests to a given server."""

    def __init__(self, program: Program, folder: Path, settings: Settings, load: Load) -> None:
        self._program, self._folder, self._settings, self._load = program, folder, settings, load
        self._numbers = itertools.count()

    def warm_up(self, server: RunningServer) -> None:
        """Run a round whose results do not count."""
        self._run(server, 0)

    def measure(self, server: RunningServer, seeds: Iterable[int]) -> Speed:
        """Run one round for each seed of random prompts. The warm-up has used the seed 0."""
        results = [self._run(server, seed) for seed in seeds]
        return Speed(*([float(result[key]) for result in results] for key in _RESULT_KEYS))

    def _run(self, server: RunningServer, seed: int) -> dict[str, float]:
        api, request = self._settings.api, self._folder / f"{next(self._numbers)}.arguments"
        path = request.with_suffix(".json")
        words = [*api.benchmark_arguments(self._settings.value), *self._load.arguments(server.url)]
        # Each round has other prompts, so that none is in the prefix cache.
        words += [f"--seed={seed}", f"{api.result_flag}={path}"]
        atomic.write_bytes(request, json.dumps(words).encode())
        while not request.with_suffix(".done").exists() and self._program.wait(0.05) is None:
            pass
        if self._program.exit_code is not None or not path.exists():
            raise self._program.failure("the engine's benchmark failed")
        result: dict[str, float] = json.loads(path.read_bytes())
        if result["completed"] != self._load.requests:
            raise server.failure("the server failed some requests of the benchmark")
        return result


@contextmanager
def started_benchmark(client: Environment, settings: Settings, load: Load) -> Iterator[Benchmark]:
    """Start the benchmark that the environment `client` has."""
    # The server has downloaded the tokenizer already.
    variables = settings.variables(client) | {"HF_HUB_OFFLINE": "1"}
    variables |= {"no_proxy": HOST, "NO_PROXY": HOST, "OPENAI_API_KEY": settings.api_key(variables)}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(client.python), benchmark_rounds.__file__, folder]
        program = Program([*command, *settings.api.benchmark_modules], variables)
        try:
            yield Benchmark(program, Path(folder), settings, load)
        finally:
            program.kill()
