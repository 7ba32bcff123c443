"""Prepares the whole compile of an extension, for when its join cannot be proven.

That is known only after the changed sources are compiled, and Bazel must know all of its actions
before it runs one. So the whole compile is always in the graph, with nothing to do if the join
holds. Its sources are in a few batches, because even an idle action costs Bazel time.
"""

import json
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.reporting import note
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import job_name
from enginekiln.steps.native.cmake import Tools
from enginekiln.steps.native.cmake_targets import CMakeTargets
from enginekiln.steps.native.linking import REASON, Link
from enginekiln.steps.native.source_jobs import ExtensionSources, SourceJob, memory_gb
from enginekiln.wheels.archive import Archive, write_files

SOURCES, LINK = "sources.zip", "link.json"
_SETTINGS = ".settings"
_BATCHES_OF_EACH_SIZE = 6


class Batch(NamedTuple):
    """Some sources that one action compiles in turn."""

    name: str
    headers: list[str]  # The header sets that it needs.
    memory_gb: int


def whole(link: Link, sources: ExtensionSources) -> tuple[Link, list[SourceJob]]:
    """Describe the compiles of all of an extension's sources, and their link."""
    paths = list(sources.sources)
    jobs = [sources.object_job(path) for path in paths]
    rebuilt = link.rebuilt._replace(way="whole", sources=paths, cutlass=sources.cutlass(paths))
    names, needed = [job.name for job in jobs], sources.needed_libraries(paths)
    return Link(link.path, rebuilt, link.patches, link.obstacle, names, needed), jobs


def announce(link: Link, sources: ExtensionSources) -> None:
    """Tell the user why an extension is compiled whole, and how long that takes."""
    note(f"{link.rebuilt}. That is {sources}.")


def _batch_name(path: str, size: int, changed: Collection[str]) -> str:
    """Choose a source's batch. A changed one is alone, so that an edit repeats no other."""
    shared = f"batch_{size}gb_{zlib.crc32(path.encode()) % _BATCHES_OF_EACH_SIZE}"
    return job_name(f"batch/{path}") if path in changed else shared


def batches(sources: ExtensionSources, changed: Collection[str]) -> list[Batch]:
    """List the batches. `sources` has those of all architectures, of which a GPU needs some."""
    header_sets = sources.header_sets(list(sources.sources))
    sizes = {path: memory_gb(source) for path, source in sources.sources.items()}
    named = {_batch_name(path, size, changed): size for path, size in sizes.items()}
    return [Batch(name, header_sets, size) for name, size in sorted(named.items())]


def write_sources(path: Path, sources: ExtensionSources, link: Link) -> None:
    """Save what `write_batches` needs, so that it need not apply the patches again."""
    settings = {"patches": sources.patches, "also_read": sources.targets.also_read}
    own = {_SETTINGS: json.dumps(settings).encode(), LINK: link.render()}
    write_files(path, {**sources.targets.written, **own})


def write_batches(
    *, request: Path, cmake: Path, target: Target, names: Sequence[str], out: Path
) -> None:
    """Write the link of a whole compile, and `NAME.zip` for each batch.

    `request` is what `write_sources` saved, with the reason. If it is empty, so are the outputs.
    """
    for name in (LINK, *(f"{name}.zip" for name in names)):
        (out / name).touch()
    if not request.stat().st_size:
        return
    with Archive(request) as archive:
        files = {name: bytes(archive.read(name)) for name in archive.names}
    settings, link = json.loads(files.pop(_SETTINGS)), Link.parse(files.pop(LINK))
    link = link._replace(rebuilt=link.rebuilt._replace(reason=files.pop(REASON).decode()))
    targets = CMakeTargets(files, Tools(cmake, target.cpu), settings["also_read"], target.archs)
    sources = ExtensionSources(targets, link.rebuilt.extension, target.archs, settings["patches"])
    changed, (link, jobs) = link.rebuilt.sources, whole(link, sources)
    announce(link, sources)
    (out / LINK).write_bytes(link.render())
    members = defaultdict[str, dict[str, bytes]](dict)
    with tempfile.TemporaryDirectory() as scratch:
        for job in jobs:
            write_files(packed := Path(scratch, f"{job.name}.zip"), job.files)
            name = _batch_name(job.source, job.memory_gb, changed)
            # The build files can list a source for these GPUs that they do not list for all.
            members[name if name in names else names[-1]][packed.name] = packed.read_bytes()
    for name, archives in members.items():
        write_files(out / f"{name}.zip", archives)
