"""An image with our Python and a lane's whole runtime. Each part of it is made once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import cached, sha256_of, size_and_mtime
from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path
from enginekiln.base.reporting import note, say
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.fetch.store import fetch_all
from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import base_wheel, derived_folder, named_file
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.oci import blobs
from enginekiln.oci.filesystem import Filesystem
from enginekiln.pipeline.build import pruned_wheel
from enginekiln.pipeline.bundling import Piece, pieces_of, seed_wheels, wheels_of, whole_lane
from enginekiln.pipeline.selection import Series
from enginekiln.steps.image import system, wheels
from enginekiln.steps.image.layer import LayerSet, write_layer_set
from enginekiln.steps.image.layout import ImageContents
from enginekiln.steps.image.settings import require_usable, settings
from enginekiln.steps.wheelhouse import require_needs
from enginekiln.wheels.wheel import Wheel


def pinned_python() -> Path:
    return installed("python") / f"bin/python{DEFAULT_PYTHON}"


def contents_for(
    all_series: list[Series], archs: Archs, base: Filesystem | None, scratch: Path
) -> ImageContents:
    if base:
        require_usable(base, all_series[0].spec.target)
    lane = whole_lane(all_series[0], archs, "an image")
    image = base.image if base else None
    started = settings(lane, image)
    pieces = pieces_of(lane, all_series, archs)
    engine, *companions = pieces.values()
    # The engine first, as a patch that does not apply is the likeliest fault.
    folders = _write_changes(lane, engine, archs, scratch)
    for piece in companions:
        described = [(patch.name, patch.diff.subject, patch.sha256) for patch in piece.patches]
        inputs = (described, piece.modules, piece.spec.packages, archs, piece.spec.compiles_ptx)
        write = partial(_write_changes, lane, piece, archs)
        folders += _kept(
            f"the changes to {piece.spec.release}", lane.runtime, inputs, write
        ).iterdir()
    pins = [pin for lock in lane.locks() for pin in (*lock.release, *lock.runtime)]
    folders += _kept(
        "what a first start works out", pins, lane.cpu, partial(_write_seed, lane)
    ).iterdir()
    for piece in pieces.values():
        write_base = partial(_write_base, piece.spec, archs)
        folders.append(
            _kept(
                str(piece.spec.release),
                piece.spec.release,
                (archs, lane.replaced, piece.spec.compiles_ptx),
                write_base,
            )
        )
    folders += _runtime([pin for pin in lane.runtime if pin.name not in pieces])
    folders += _foundation(lane.cpu, has_base=bool(base))
    name = lane.name if all_series[0].spec.lane else lane.release.wheel.name
    parts = list(map(LayerSet.read, folders))
    return ImageContents(
        name, lane.release, lane.target.on(*archs), parts, lane.runtime, started, image
    )


def _kept(
    what: str, pins: Iterable[Pin | None], inputs: object, write: Callable[[Path], object]
) -> Path:
    """For these files, these other inputs, and this enginekiln with its compilers."""
    locks = (lock_path(name) for name in ("cuda", "gcc", "gcc_aarch64", "ptx", "python"))
    tools = [sha256_of(lock) for lock in locks if lock.exists()]
    key = hashlib.sha256(repr((what, derived_folder(*pins).name, inputs, tools)).encode())

    def announce_and_write(folder: Path) -> None:
        say(f"Packing {what}")
        write(folder)

    return cached(
        blobs.cache_path(f"part-{key.hexdigest()[:32]}"), announce_and_write, size_and_mtime
    )


def _write_base(spec: Spec, archs: Archs, folder: Path) -> None:
    with Wheel(base_wheel(spec.release)) as upstream:
        pruned = pruned_wheel(spec, upstream, archs)
    wheels.write_base(pruned, pinned_python(), folder)


def _write_changes(lane: Lane, piece: Piece, archs: Archs, folder: Path) -> list[Path]:
    with atomic.scratch_beside(blobs.cache_path("wheels")) as scratch:
        parents = wheels_of(lane, piece, archs, scratch)
        require_needs(next(iter(parents)), lane)
        for wheel, parent in parents.items():
            wheels.write_changes(wheel, parent, pinned_python(), folder / wheel.stem)
    return [folder / wheel.stem for wheel in parents]


def _write_seed(lane: Lane, folder: Path) -> None:
    with atomic.scratch_beside(blobs.cache_path("wheels")) as scratch:
        found = seed_wheels(lane, scratch)
        for wheel in found:
            wheels.write_changes(wheel, None, pinned_python(), folder / wheel.stem)
        if not found:  # An empty folder would count as a damaged one.
            write_layer_set(folder / "none", {})


def _runtime(pins: list[Pin]) -> Iterator[Path]:
    def write(own: list[Pin], folder: Path) -> None:
        with ThreadPoolExecutor(4) as pool:
            wheels.write_runtime(list(pool.map(named_file, own)), pinned_python(), folder)

    for stage in sorted(set(map(wheels.layer_kind_of, pins))):
        own = [pin for pin in pins if wheels.layer_kind_of(pin) == stage]
        yield _kept(f"the {stage.name.lower()} layer", own, (), partial(write, own))


def _foundation(cpu: str, has_base: bool) -> Iterator[Path]:
    def archives(pins: list[Pin]) -> dict[Pin, Path]:
        return dict(zip(pins, fetch_all(pins), strict=True))

    if not lock_path("image", cpu).exists():
        raise InputError(f"enginekiln pins no Python for {cpu} images. Build a bundle instead.")
    tools = read_lock(lock_path("image", cpu))
    yield _kept(
        "Python and the compilers",
        tools,
        (),
        lambda folder: system.write_python(archives(tools), pinned_python(), folder),
    )
    if not has_base:
        pins = read_lock(lock_path("system", cpu))
        yield _kept("the system", pins, (), lambda out: system.write_system(archives(pins), out))
        if "bash" not in {pin.name for pin in pins}:
            note(
                f"no shell is pinned for {cpu}, and ninja needs one to compile a kernel that is "
                "not prebuilt. If your model has such kernels, give --base, as in ubuntu:24.04"
            )
