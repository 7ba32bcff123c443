"""Compiles a plan's native sources without Bazel, through the same steps and to the same bytes."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from enginekiln.base import atomic, host
from enginekiln.base.derived import sha256_of
from enginekiln.base.folders import cache_folder, lock_path, required_lock
from enginekiln.fetch.pin import read_lock
from enginekiln.fetch.store import fetch_all
from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.lane import Lane
from enginekiln.steps import local_compiles
from enginekiln.steps.local_compiles import Task, kept_for
from enginekiln.steps.native import headers
from enginekiln.steps.native.jobs import Job, jobs_of, torch_fixes
from enginekiln.steps.native.linking import link_extension
from enginekiln.steps.overlay import Overlay
from enginekiln.steps.plan import Plan
from enginekiln.wheels.wheel import Wheel


def compile_extensions(
    plan: Plan, everything: bool, pruned: Path, lane: Callable[[], Lane]
) -> list[Overlay]:
    """`lane` has the torch to compile against."""
    jobs, target = list(jobs_of(plan, everything)), plan.target
    if not (jobs and plan.native):
        return []
    compiles = [each for job in jobs for each in job.compiles]
    fixes = list(torch_fixes(plan.native).values())
    names = sorted({name for each in compiles for name in each.headers})
    archives = {name: _headers(name, fixes, lane) for name in names}
    with atomic.scratch_beside(cache_folder() / "prebuilt/recipes") as folder:
        tasks = []
        for index, each in enumerate(compiles):
            each.write(recipe := folder / f"{index}.zip")
            shared = [archives[name] for name in each.headers]
            doing = f"Compiling {each.source} for {format_archs(target.archs)}"
            make = partial(local_compiles.compiled, recipe, shared, target, doing)
            tasks.append(Task(make, each.memory_gb))
        objects = iter(local_compiles.run_all(tasks, f"Compiling for {format_archs(target.archs)}"))

    def linked(job: Job) -> Overlay:
        own = [next(objects) for _ in job.compiles]
        return link_extension(job.link, own, wheel, target, local_compiles.gcc_for(target))

    with Wheel(pruned) as wheel:
        return list(map(linked, jobs))


def _headers(name: str, fixes: Sequence[bytes], lane: Callable[[], Lane]) -> Path:
    inputs, doing = [name, sha256_of(Path(headers.__file__))], f"Packing the headers of {name}"
    if name == headers.PYTHON:

        def pack_python(out: Path) -> None:
            headers.pack_python(installed("python") / "bin/python3", out)

        return kept_for([*inputs, sha256_of(required_lock("python"))], ".zip", doing, pack_python)
    wanted, fixes = headers.SETS[name], fixes if name == headers.TORCH else []
    locks = (read_lock(lock_path(lock, host.DEFAULT_CPU)) for lock in wanted.locks)
    pinned = [pin for lock in locks for pin in lock] or lane().runtime
    pins = [pin for pin in pinned if pin.name in wanted.packages]
    inputs += [*(pin.sha256 for pin in pins), *(hashlib.sha256(fix).hexdigest() for fix in fixes)]
    return kept_for(
        inputs, ".zip", doing, lambda out: headers.pack(name, fetch_all(pins), fixes, out)
    )
