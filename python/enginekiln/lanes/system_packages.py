"""Pins the system packages that a lane or a recipe declares, in `images/NAME.CPU.lock`."""

import re
from collections.abc import Sequence
from pathlib import Path

from enginekiln.base import document
from enginekiln.base.errors import InputError
from enginekiln.base.transaction import Writes
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.lanes.image_settings import IMAGES
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.recipe import Recipe

# What a bare name stands for. torchcodec cannot load a later FFmpeg.
_USUAL_VERSIONS = {"ffmpeg": "ffmpeg<9"}
# Debian's and Ubuntu's names for some of conda-forge's packages.
_APT_NAMES = {
    "rdma-core": r"rdma-core|ibverbs-(providers|utils)|rdmacm-utils|infiniband-diags"
    r"|lib(ibverbs|ibumad|rdmacm)(\d|-dev)",
    "ffmpeg": r"ffmpeg|lib(av(codec|device|filter|format|util)|sw(resample|scale))(\d+|-dev)",
    "libsndfile": r"libsndfile1?(-dev)?",
    **{name: name for name in ("git", "jq", "wget")},
}


def for_apt(names: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """Return the packages that stand for these of apt's, and the names that we know none for."""
    known = {
        name: package
        for name in names
        for package, pattern in _APT_NAMES.items()
        if re.fullmatch(pattern, name)
    }
    return tuple(sorted({*known.values()})), [name for name in names if name not in known]


def lock_path(root: Path, name: str, cpu: str) -> Path:
    return root / IMAGES / f"{name}.{cpu}.lock"


def declared(lane: Lane, recipe: Recipe | None) -> tuple[Lane | Recipe, list[str]]:
    """Return the requirements of an image, after the lane or the recipe whose lock has them."""
    own = {*lane.image().packages}
    if recipe and (more := {*recipe.image.packages} - own):
        return recipe, sorted(own | more)
    return lane, sorted(own)


def lock_writes(root: Path, name: str, requirements: Sequence[str], cpu: str) -> Writes:
    """Resolve the requirements to their newest versions, and return the write of their lock."""
    from enginekiln.fetch.conda_solver import solve  # noqa: PLC0415 - slow, and builds need none

    pins = solve([_USUAL_VERSIONS.get(each, each) for each in requirements], cpu)
    fields = {"conda": sorted({*requirements}), "packages": [pin.fields() for pin in pins]}
    return {lock_path(root, name, cpu): document.render(fields)}


def pinned(lane: Lane, recipe: Recipe | None, cpu: str) -> list[Pin]:
    """Return the pins of an image's system packages. Refuse a lock that is missing or outdated."""
    owner, requirements = declared(lane, recipe)
    if not requirements:
        return []
    path = lock_path(owner.root, owner.name, cpu)
    if not path.exists() or document.read(path, lambda lock: lock["conda"]) != requirements:
        raise InputError(
            f"{path} does not pin the system packages that {owner.name} declares: "
            f"{', '.join(requirements)}. Pin them with `enginekiln pin {owner.name} --cpu {cpu}`."
        )
    return read_lock(path)
