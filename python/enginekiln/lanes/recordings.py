"""Reads and writes a recipe's lock, `recipes/NAME.lock`, which `enginekiln warm` fills.

The lock has one recording for each kind of GPU that the recipe was warmed on.
"""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document
from enginekiln.base.errors import InputError
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.recipe import Recipe


class Recording(NamedTuple):
    """What one launch of a recipe compiled and tuned."""

    gpu: str  # The GPU's name, as its driver reports it.
    arch: str
    cpu: str
    # These two can be built again with no GPU.
    modules: tuple[str, ...]
    ptx: tuple[str, ...]  # What the driver compiled, as `PACKAGE/HASH.ARCH`.
    file: str  # The kernel cache, which holds the rest. It lies beside the lock.
    sha256: str


def gpu_label(gpu: str) -> str:
    """Turn a GPU's name into one that a file or a package can have."""
    return "_".join(re.findall(r"[a-z0-9]+", gpu.lower().removeprefix("nvidia"))) or "gpu"


def lock_path(recipe: Recipe) -> Path:
    return recipe.path.with_suffix(".lock")


def _from_fields(fields: document.Fields) -> list[Recording]:
    found = [Recording(**item) for item in fields["recordings"]]
    for each in found:
        texts = (each.gpu, each.arch, each.cpu, each.file, each.sha256, *each.modules, *each.ptx)
        has_lists = all(isinstance(field, list) for field in (each.modules, each.ptx))
        if not has_lists or set(map(type, texts)) != {str}:
            raise ValueError("a recording has a field of the wrong type")
        if Path(each.file).name != each.file or not each.file.endswith(".kernels"):
            raise ValueError(f"{each.file!r} is not the name of a kernel cache beside it")
    return [each._replace(modules=tuple(each.modules), ptx=tuple(each.ptx)) for each in found]


def read_recordings(recipe: Recipe) -> list[Recording]:
    """Return all recordings of a recipe. One that was never warmed has none."""
    path = lock_path(recipe)
    return document.read(path, _from_fields) if path.exists() else []


def recordings_for(recipe: Recipe, cpu: str, archs: Archs) -> list[Recording]:
    """Return the recordings that a build for these machines holds."""
    names = set(map(str, archs))
    return [each for each in read_recordings(recipe) if each.cpu == cpu and each.arch in names]


def read_kernel_cache(recipe: Recipe, recording: Recording) -> bytes:
    """Read a recording's kernel cache, and refuse one that is not the file that the lock pins."""
    path = recipe.path.with_name(recording.file)
    data = path.read_bytes() if path.is_file() else None
    if data is None or hashlib.sha256(data).hexdigest() != recording.sha256:
        raise InputError(
            f"the kernel cache {path} is {'missing' if data is None else 'damaged'}. Restore it, "
            f"or remove {lock_path(recipe)} and run `enginekiln warm {recipe.name}` again."
        )
    return data


def render(recordings: list[Recording]) -> bytes:
    """Return the contents of a lock."""
    return document.render({"recordings": [each._asdict() for each in sorted(recordings)]})
