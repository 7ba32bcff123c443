"""Builds a wheel, a bundle or an image without Bazel, and puts it into the user's folder."""

# Building a wheel must not pay for importing the rest.
# ruff: noqa: PLC0415

import hashlib
import os
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import cache_folder
from enginekiln.base.locking import exclusive_folder
from enginekiln.base.reporting import say
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.specs import Spec
from enginekiln.patches.series import Patch
from enginekiln.pipeline.graph import Graph
from enginekiln.pipeline.runner import local_runner
from enginekiln.pipeline.selection import Series
from enginekiln.wheels.manifest import is_as_built


def build_wheel(spec: Spec, patches: list[Patch], archs: Archs, out: Path) -> Path:
    """Build one package's patched wheel, and return its path."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder. Give -o the folder to write the wheel into.")
    with local_runner() as runner:
        step = Graph([Series(spec, patches)], runner).wheel(archs)
        if os.path.lexists(wheel := out / step.output.file) and not is_as_built(wheel):
            raise InputError(
                f"{wheel} is not as enginekiln wrote it, and the new wheel has the same name. "
                "Move it away, or give -o another folder."
            )
        runner.prepare(step)
        # The wheel appears in `out` only once it has passed its audit.
        with atomic.scratch_beside(out / "wheel") as scratch:
            runner.call(step, scratch)
            return (scratch / step.output.file).replace(wheel)


def remove_earlier_build(wheel: Path, spec: Spec, archs: Archs, without: list[str]) -> None:
    """Remove the wheel that the same command last wrote beside this one, so that a glob finds one.

    Wheels of other lanes, GPUs or options stay, and so does one that the user has changed.
    """
    assert spec.lane
    folder, package = wheel.parent, spec.release.wheel.name
    source = spec.lane.path.resolve(), spec.name, package, spec.compiling, sorted(without)
    keys = (repr(each).encode() for each in (folder.resolve(), (source, archs)))
    place, command = (hashlib.sha256(key).hexdigest()[:16] for key in keys)
    record = cache_folder() / "records" / f"wheels-{place}" / command
    if record.exists() and (earlier := folder / record.read_text()) != wheel:
        # Another command may have written that very wheel too, or made it part of a bundle.
        others = [path for path in record.parent.glob("[!.]*") if path != record]
        is_shared = any(path.read_text() == earlier.name for path in others)
        if is_as_built(earlier) and not is_shared and not (folder / "requirements.txt").exists():
            earlier.unlink()
            say(f"Removed the earlier {earlier.name}")
    atomic.write_bytes(record, wheel.name.encode())


def build_bundle(all_series: list[Series], archs: Archs, out: Path) -> None:
    """Build a lane's bundle. The first series is the engine's."""
    from enginekiln.steps.bundle_folder import BundleFolder

    BundleFolder(out)  # Refuses a folder with the user's files, before any work is done.
    with local_runner() as runner:
        runner.prepare(step := Graph(all_series, runner).bundle(archs))
        with exclusive_folder(out):
            runner.call(step, out, for_user=True)


def build_image(
    all_series: list[Series], archs: Archs, base: str | None, out: Path
) -> tuple[str, str]:
    """Build a lane's image as an OCI layout, and return its digest and its name in Docker."""
    from enginekiln.steps.image.layout import require_replaceable

    require_replaceable(out)
    with local_runner() as runner:
        step = Graph(all_series, runner, base).image(archs)
        if (used := step.arguments.get("base")) and Path(str(used)).resolve() == out.resolve():
            raise UsageError(f"{out} is the base. Give -o another folder.")
        runner.prepare(step)
        digest, tag = runner.call(step, out, replace=True)
        return digest, tag
