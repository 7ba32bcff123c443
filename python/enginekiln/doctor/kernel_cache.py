"""Checks whether an installed kernel cache fits this machine, these packages and these patches."""

import os
from collections.abc import Iterator

from enginekiln.doctor.environment import Environment
from enginekiln.doctor.finding import Finding
from enginekiln.engines import ENGINES, guard
from enginekiln.engines.embedded import kernel_cache
from enginekiln.gpu.nvidia import devices


def check_kernel_cache(environment: Environment) -> Iterator[Finding]:
    """Say why the engine would compile what its kernel cache holds."""
    gpus = [gpu.name for gpu in devices.candidate_gpus()]
    for engine in (each for each in environment.servers if gpus and each.manifest):
        if isinstance(chosen := kernel_cache.choose(engine.site, gpus), str):
            problem = f"the kernel cache is not used, because {chosen}"
            yield Finding("warning", "kernel-cache", problem, "run `enginekiln warm` on this GPU")
        elif chosen:
            _, index = chosen
            caches = guard.installed_caches(ENGINES[engine.name], engine.site, os.environ)
            # Only the server knows its arguments, and its log says if those differ.
            launch = kernel_cache.Launch(*index[kernel_cache.LAUNCH])
            found = kernel_cache.obstacles(index, engine.folder, caches, launch)
            if unused := kernel_cache.explain(found):
                problem = f"the kernel cache is used except for {unused}"
                fix = f"run `enginekiln warm {index['recipe']}` again, for the quickest first start"
                yield Finding("note", "kernel-cache", problem, fix)
