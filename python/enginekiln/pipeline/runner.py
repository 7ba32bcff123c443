"""Runs the build graph in this process, and reuses what the cache already holds."""

import hashlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from enginekiln.base import atomic, reporting
from enginekiln.base.derived import cached, code_digest, is_cached, sha256_of
from enginekiln.base.folders import cache_folder
from enginekiln.base.memory import available_gb
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.toolchains import installed
from enginekiln.lanes.releases import named_files
from enginekiln.pipeline.step import Cache, Data, Output, Step, Tool, Value, items_of

_PACKAGE = Path(__file__).parents[1]


class Runner:
    """Runs each step at most once. The outputs of uncached steps go into `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._folders: dict[str, Path] = {}  # Of the finished steps, by key.
        self._downloads: dict[Pin, Path] = {}
        self._setting_up = threading.Lock()

    def path(self, file: Output | Pin) -> Path:
        """Return the path of a download or of a step's output, after fetching or building it."""
        if isinstance(file, Pin):
            self.download([file])
            return self._downloads[file]
        self._finish([file.step])
        return self._folders[file.step.key] / file.file

    def prepare(self, step: Step) -> None:
        """Build and fetch all that a step reads."""
        self._finish(step.inputs)
        self.download([value for _, value in step.values() if isinstance(value, Pin)])

    def call(self, step: Step, out: Path, **more: object) -> Any:  # noqa: ANN401 - the step's own
        """Run a prepared step with `out` as its folder, and return what its function returns."""
        arguments: dict[str, object] = {}
        for name, argument in step.arguments.items():
            if argument is not None:
                values = [self._resolve(step, value) for value in items_of(argument)]
                arguments[name] = values if isinstance(argument, list) else values[0]
        module, _, function = step.function.rpartition(".")
        run = getattr(import_module(f"enginekiln.steps.{module}"), function)
        return run(out=out, **arguments, **more)

    def download(self, pins: Sequence[Pin]) -> None:
        """Fetch the files that this runner has not yet fetched and verified."""
        with self._setting_up:
            missing = [pin for pin in dict.fromkeys(pins) if pin not in self._downloads]
            self._downloads.update(zip(missing, named_files(missing), strict=True))

    def tool(self, name: str) -> Path:
        """Return the folder of a pinned tool, which is installed on first use."""
        with self._setting_up:
            return installed(name)

    def _resolve(self, step: Step, value: Value) -> object:
        if isinstance(value, Output | Pin):
            return self.path(value)
        if isinstance(value, Tool):
            return self.tool(value.name)
        if isinstance(value, Data):
            atomic.write_bytes(path := self._scratch / f"{step.key}.in" / value.name, value.content)
            return path
        return value

    def _finish(self, wanted: Sequence[Step]) -> None:
        """Run the steps and their inputs: first all quick ones that can run, then the slow ones."""
        waiting: dict[str, Step] = {}

        def visit(step: Step) -> None:
            if step.key in self._folders or step.key in waiting:
                return
            if step.condition and not self.path(step.condition).stat().st_size:
                self._folders[step.key] = folder = self._scratch / step.key
                folder.mkdir(parents=True)
                for name in step.outputs:
                    (folder / name).touch()
                return
            if (cache := step.cache) and not step.code:
                folder = self._cached_folder(step, cache)
                if is_cached(folder, cache.fingerprint):
                    self._folders[step.key] = folder
                    return
            for each in step.inputs:
                visit(each)
            waiting[step.key] = step

        for step in wanted:
            visit(step)
        while steps := [step for key, step in waiting.items() if key not in self._folders]:
            ready = [s for s in steps if all(each.key in self._folders for each in s.inputs)]
            if quick := next((step for step in ready if not step.code), None):
                self._run(quick)
            else:
                self._run_in_parallel(ready)

    def _cached_folder(self, step: Step, cache: Cache) -> Path:
        """Return where a step's folder is in its cache."""
        if step.code:
            key = step.hash(lambda output: sha256_of(self.path(output)))
            code = "".join(sha256_of(_PACKAGE / file) for file in step.code)
        else:
            key, code = step.key, code_digest()
        return cache.path(hashlib.sha256((key + code).encode()).hexdigest()[:32])

    def _run(self, step: Step) -> None:
        def make(folder: Path) -> None:
            self.prepare(step)
            (reporting.say if step.cache else reporting.detail)(step.message)
            if step.code and step.memory_gb > (free_gb := available_gb()):
                reporting.warn(
                    f"this may take {step.memory_gb} GiB of memory, and {free_gb:.1f} are "
                    "available. If it is killed, free some and build again."
                )
            folder.mkdir(parents=True)
            self.call(step, folder)

        if cache := step.cache:
            folder = cached(self._cached_folder(step, cache), make, cache.fingerprint)
        else:
            make(folder := self._scratch / step.key)
        self._folders[step.key] = folder

    def _run_in_parallel(self, steps: Sequence[Step]) -> None:
        """Run as many at a time as the cores and the memory allow. None starts after a failure."""
        cores = len(os.sched_getaffinity(0))
        # The largest start first, so that small ones fill the memory that they leave.
        waiting = sorted(steps, key=lambda step: -step.memory_gb)
        running: dict[Future[None], Step] = {}
        with (
            reporting.progress("Compiling", len(steps), "files") as advance,
            ThreadPoolExecutor(cores) as pool,
        ):
            while waiting or running:
                free_gb = available_gb()
                if not running:
                    budget_gb = free_gb
                for step in list(waiting):
                    # A compile reaches its peak late, so what it declares counts from its start.
                    # The memory that is free now also shows what other programs have taken since.
                    reserved_gb = sum(each.memory_gb for each in running.values())
                    fits = step.memory_gb <= min(budget_gb - reserved_gb, free_gb)
                    if not running or (fits and len(running) < cores):
                        free_gb -= step.memory_gb
                        waiting.remove(step)
                        running[pool.submit(self._run, step)] = step
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    del running[future]
                    advance(1)


@contextmanager
def local_runner() -> Iterator[Runner]:
    """Yield a runner whose scratch folder is in the cache, and is removed afterwards."""
    with atomic.scratch_beside(cache_folder() / "derived/build") as scratch:
        yield Runner(scratch)
