"""The step that links an extension's compiled sources into the libraries for the wheel."""

import json
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.gpu.nvidia import fatbin
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import BuildDirectory, build_directory
from enginekiln.steps.native.joining.library import Library, UnjoinableError
from enginekiln.steps.native.joining.link_plan import Objects, plan_link
from enginekiln.steps.native.joining.trampolines import link_with_trampolines
from enginekiln.steps.overlay import OVERLAY, Overlay
from enginekiln.wheels.manifest import Rebuilt
from enginekiln.wheels.wheel import Recorded, Wheel


class Link(NamedTuple):
    """How one extension is linked."""

    path: str  # In the wheel.
    rebuilt: Rebuilt
    jobs: list[str]  # The compile jobs whose objects are linked, in order.
    needed: list[str]  # The libraries that the result loads.
    patches: str  # Their names, for errors.
    notice: str  # What it lacks of upstream's binary, if anything.
    # For joining: all of upstream's sources, those to replace, and what `plan_link` reads of them.
    sources: list[str]
    replaced: list[str]
    text: str

    def render(self) -> bytes:
        """Return the link as JSON."""
        return json.dumps(self._asdict()).encode()


def link_extension(
    *, link: Path, objects: Sequence[Path] = (), pruned: Path, target: Target, gcc: Path, out: Path
) -> None:
    """Link an extension's objects as the file `link` says, and write the result as an overlay."""
    fields = json.loads(link.read_bytes())
    work = Link(**fields)._replace(rebuilt=Rebuilt(*fields["rebuilt"]))
    name, by_job = work.rebuilt.extension, {path.stem: path for path in objects}
    subject = f"with {work.patches}, {name}" if work.patches else name
    if work.notice:
        warn(work.notice)
    with build_directory(gcc, f"{subject} does not link:", "Mend the patch.") as directory:
        names = [f"{index}.o" for index in range(len(work.jobs))]
        for copy, job in zip(names, work.jobs, strict=True):
            (directory.folder / copy).write_bytes(by_job[job].read_bytes())
        try:
            with Wheel(pruned) as wheel:
                files = _linked(work, names, directory, wheel, target.cpu)
        except UnjoinableError as error:
            raise InputError(
                f"{subject} cannot be joined to upstream's binary, because {error}. To compile all "
                "of it instead, give --compile-extensions, or to Bazel --compile_extensions."
            ) from None
    fatbin.prune(files[work.path], target.archs, work.path)
    packed = {path: Recorded.compress(path, data, executable=True) for path, data in files.items()}
    Overlay(dict(packed), [work.rebuilt]).write(out / OVERLAY)


def _linked(
    link: Link, names: list[str], directory: BuildDirectory, pruned: Wheel, cpu: str
) -> dict[str, bytearray]:
    """Return the wheel's new files: one whole library, or a small one and upstream's, edited."""
    if link.rebuilt.way == "whole":
        return {link.path: bytearray(directory.link(["-Wl,--strip-debug", *names], link.needed))}
    library = Library(pruned.read(link.path), link.rebuilt.extension, cpu, link.sources)
    objects = Objects.read((directory.folder / name).read_bytes() for name in names)
    plan = plan_link(library, objects, link.replaced, link.text)
    ours, original = link_with_trampolines(library, plan, directory, names, link.needed)
    folder = posixpath.dirname(link.path)
    return {link.path: bytearray(ours), f"{folder}/{original}": library.data}
