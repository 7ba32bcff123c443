"""Runs compiles without Bazel: each once for its inputs, and as many at a time as fit."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import reporting
from enginekiln.base.derived import cached, sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, required_lock
from enginekiln.fetch.toolchains import installed, relocate_gcc
from enginekiln.lanes.target import Target
from enginekiln.steps import compiler

SETTING_UP = threading.Lock()


class Task(NamedTuple):
    make: Callable[[], Path]
    memory_gb: int = 1
    cores: int = 1


def kept_for(inputs: Iterable[str], suffix: str, doing: str, make: Callable[[Path], None]) -> Path:
    """A file that is made once for these inputs' hashes."""
    key = hashlib.sha256("".join(inputs).encode()).hexdigest()[:32]

    def announce_and_make(out: Path) -> None:
        if doing:
            reporting.say(doing)
        make(out)

    return cached(cache_folder() / "prebuilt" / f"{key}{suffix}", announce_and_make)


def gcc_for(target: Target) -> Path:
    assert target.toolchain
    with SETTING_UP:
        return installed(target.toolchain.lock, finish=relocate_gcc)


def compiled(recipe: Path, headers: Sequence[Path], target: Target, doing: str) -> Path:
    def make(out: Path) -> None:
        with SETTING_UP:
            cuda = installed("cuda") / "nvidia/cu13"
        try:
            compiler.compile_recipe(recipe, cuda, gcc_for(target), out, *headers)
        except compiler.CompileError as error:
            raise InputError(str(error)) from None

    assert target.toolchain
    tools = [*map(required_lock, ("cuda", target.toolchain.lock)), Path(compiler.__file__)]
    return kept_for(map(sha256_of, [*tools, *headers, recipe]), ".out", doing, make)


def run_all(tasks: Sequence[Task], label: str) -> list[Path]:
    """In their order. After a failure, none is started."""
    cores = len(os.sched_getaffinity(0))
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / (1 << 30)
    waiting, results = dict(enumerate(tasks)), dict[int, Path]()
    running: dict[Future[Path], int] = {}

    def fits(task: Task) -> bool:
        all_of_them = [task, *(tasks[index] for index in running.values())]
        has_cores = sum(each.cores for each in all_of_them) <= cores
        return not running or (has_cores and sum(e.memory_gb for e in all_of_them) <= memory_gb)

    with (
        reporting.progress(label, len(tasks), "files") as advance,
        ThreadPoolExecutor(cores) as pool,
    ):
        while waiting or running:
            # The largest first, so that small ones fill the memory that they leave.
            for index in sorted(waiting, key=lambda index: -tasks[index].memory_gb):
                if fits(tasks[index]):
                    running[pool.submit(waiting.pop(index).make)] = index
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)] = future.result()
                advance(1)
    return [results[index] for index in range(len(tasks))]
