"""Records a recipe's launch from its bundle, as the action of `//:<recipe>_warm_<arch>`."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.gpu.arch import backend_of, parse_archs
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.recordings import lock_path
from enginekiln.serving.installing import install_bundle
from enginekiln.serving.recording import recorder, saving
from enginekiln.steps.variables import FILE


def warm(
    *,
    bundle: Path,
    recipe: Path,
    variables: Path,
    lock: Path | None = None,
    arch: str,
    ptx_tools: Path,
    out: Path,
) -> None:
    """Write the recipe's new lock and kernel cache, for the user to copy into `recipes`."""
    env = json.loads((variables / FILE).read_bytes())
    read = Recipe.read(recipe, is_lane_checked=False)._replace(path=out / recipe.name, env=env)
    recorder.require_cuda(backend_of(parse_archs(arch)), read)
    if (gpu := recorder.gpu_to_record(read)).arch != arch:
        raise InputError(
            f"this target is for {arch}, and the {gpu.name} here is {gpu.arch}. Build that "
            f"architecture's target, or add --config=remote for an executor with gpu={arch}."
        )
    if lock:
        shutil.copyfile(lock, lock_path(read))
    # The engine puts sockets in TMPDIR, and an action's own has too long a path for one.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ.update(TMPDIR=scratch, HOME=scratch, ENGINEKILN_CACHE=f"{scratch}/cache")
        environment = install_bundle(bundle, Path(scratch, "env"))
        new = recorder.record(environment, read, False, ptx_tools.absolute, Path(scratch))
        saving.save(read, new, Path(scratch))
