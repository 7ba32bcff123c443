"""From an extension's objects to its files in the wheel."""

import json
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.gpu.nvidia import fatbin
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import CompileError, Workshop, workshop
from enginekiln.steps.native.joining.library import Library, UnjoinableError
from enginekiln.steps.native.joining.seam import Objects, find_seam
from enginekiln.steps.native.joining.stitching import stitch
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.manifest import Rebuilt
from enginekiln.wheels.wheel import Recorded, Wheel


class Link(NamedTuple):
    path: str  # In the wheel.
    rebuilt: Rebuilt
    needed: list[str]
    patches: str
    notice: str  # What it lacks of upstream's binary, if anything.
    # For joining: all of upstream's sources, those to replace, and what `find_seam` reads of them.
    sources: list[str]
    replaced: list[str]
    text: str

    def render(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Link":
        path, rebuilt, *rest = json.loads(data)
        return cls(path, Rebuilt(*rebuilt), *rest)


def link_extension(
    link: Link, objects: Sequence[Path], pruned: Wheel, target: Target, gcc: Path
) -> Overlay:
    name = link.rebuilt.extension
    subject = f"with {link.patches}, {name}" if link.patches else name
    if link.notice:
        warn(link.notice)
    try:
        with workshop(gcc, f"{subject} does not link:{{}}Mend the patch.") as shop:
            names = [f"{index}.o" for index in range(len(objects))]
            for copy, path in zip(names, objects, strict=True):
                (shop.folder / copy).write_bytes(path.read_bytes())
            files = _linked(link, names, shop, pruned, target.cpu)
    except CompileError as error:
        raise InputError(str(error)) from None
    except UnjoinableError as error:
        raise InputError(
            f"{subject} cannot be joined to upstream's binary, because {error}. To compile all of "
            "it instead, give --compile-extensions, or to Bazel --compile_extensions."
        ) from None
    fatbin.prune(files[link.path], target.archs, link.path)
    packed = {path: Recorded.compress(path, data, executable=True) for path, data in files.items()}
    return Overlay.of(dict(packed), link.rebuilt)


def _linked(
    link: Link, names: list[str], shop: Workshop, pruned: Wheel, cpu: str
) -> dict[str, bytearray]:
    if link.rebuilt.way == "whole":
        return {link.path: bytearray(shop.link(["-Wl,--strip-debug", *names], link.needed))}
    library = Library(pruned.read(link.path), link.rebuilt.extension, cpu, link.sources)
    objects = Objects.read((shop.folder / name).read_bytes() for name in names)
    seam = find_seam(library, objects, link.replaced, link.text)
    ours, kept = stitch(library, seam, shop, names, link.needed)
    folder = posixpath.dirname(link.path)
    return {link.path: bytearray(ours), f"{folder}/{kept}": library.data}
