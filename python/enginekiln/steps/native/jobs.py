"""Turns a plan's native changes into compile jobs, and a link for each extension."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.steps.compiler import JOB, Job
from enginekiln.steps.native import fallback
from enginekiln.steps.native.changes import Extension, NativeChanges
from enginekiln.steps.native.cmake_targets import CMakeTargets
from enginekiln.steps.native.fallback import Batch
from enginekiln.steps.native.linking import Link
from enginekiln.steps.native.source_jobs import OWN_CHANGES, ExtensionSources, SourceJob
from enginekiln.steps.plan import Plan
from enginekiln.wheels.archive import write_files
from enginekiln.wheels.manifest import Rebuilt

_ASKED = "that was asked for"


class ExtensionJobs(NamedTuple):
    """The compiles of one extension, and its link."""

    sources: ExtensionSources
    link: Link
    compiles: list[SourceJob]
    # For a join: the replaced sources as they were, and the work if the join cannot be proven.
    stock: Sequence[SourceJob] = ()
    batches: Sequence[Batch] = ()

    @property
    def outputs(self) -> list[str]:
        """The files that `write_jobs` writes for it, beside the jobs."""
        name = self.sources.extension
        return [f"{name}.json", *[f"{name}.{fallback.SOURCES}"] * bool(self.batches)]


def write_jobs(plan: Plan, everything: bool, expected: Collection[str], out: Path) -> None:
    """Write each extension's `outputs`, and `NAME.zip` for each expected compile job.

    Bazel's targets for several architectures expect the jobs of all. Those not needed stay empty.
    """
    archives = {name: {JOB: Job("", "", []).render()} for name in expected}
    for work in jobs_of(plan, everything):
        link, name = work.link, work.sources.extension
        if link.rebuilt.way == "whole":
            _require_whole(link)
            fallback.announce(link, work.sources)
        (out / f"{name}.json").write_bytes(link.render())
        if work.batches:
            fallback.write_sources(out / f"{name}.{fallback.SOURCES}", work.sources, link)
        for job in (*work.compiles, *work.stock):
            if job.name not in expected:
                raise InputError(
                    f"{job.source} is only compiled for this choice of architectures, which "
                    "Bazel cannot know beforehand. Build it with `enginekiln build`."
                )
            archives[job.name] = job.files
    for name, files in archives.items():
        write_files(out / f"{name}.zip", files)


def _require_whole(link: Link) -> None:
    """Refuse to compile an extension whole if the GPUs would lose ops by it."""
    if link.obstacle and link.rebuilt.reason == _ASKED:
        raise InputError(
            f"{link.rebuilt.extension} cannot be compiled whole, because {link.obstacle}. Leave "
            "out the flag that compiles every extension. Patches are compiled without it too."
        )
    if link.obstacle:
        raise link.refusal(link.rebuilt.reason)


def jobs_of(plan: Plan, everything: bool) -> Iterator[ExtensionJobs]:
    """Yield the work for each changed extension or, with `everything`, for all of them."""
    changes = plan.native
    if not changes:
        return
    for extension in changes.extensions:
        rebuilt = changes.rebuilt.get(extension.name)
        if everything and not extension.obstacle:
            rebuilt = Rebuilt(extension.name, "whole", _ASKED, [], [])
        if rebuilt:
            yield _jobs(plan, changes, extension, rebuilt)


def _jobs(
    plan: Plan, changes: NativeChanges, extension: Extension, rebuilt: Rebuilt
) -> ExtensionJobs:
    """Describe the compiles and the link of one extension."""
    name, archs, patched = extension.name, plan.target.archs, changes.patched
    by_source = {path: _patches(plan, name, path) for path in rebuilt.sources}
    lost = (each for each in extension.missing if any(str(a) in each.archs for a in archs))
    obstacle = extension.obstacle or next((f"it would be {project}" for project in lost), "")
    link = Link(extension.path, rebuilt, _patches(plan, name), obstacle)
    if rebuilt.way == "whole":
        # Alone in its library, a source needs no host code for other GPUs.
        targets = CMakeTargets(patched.written, changes.tools, patched.also_read, archs)
        sources = ExtensionSources(targets, name, archs, by_source)
        return ExtensionJobs(sources, *fallback.whole(link, sources))
    sources = ExtensionSources(patched, name, archs, by_source)
    before = sources._replace(targets=changes.stock)
    compiles = [sources.object_job(path, is_joined=True) for path in rebuilt.sources]
    replaced = [path for path in (*rebuilt.sources, *rebuilt.removed) if path in before.sources]
    link = link._replace(
        rebuilt=rebuilt._replace(cutlass=sources.cutlass(rebuilt.sources)),
        jobs=[job.name for job in compiles],
        needed=sources.needed_libraries(rebuilt.sources),
        stock_sources=list(before.sources),
        patched_sources=list(sources.sources),
        replaced=replaced,
    )
    batches = [] if extension.obstacle else fallback.batches(sources, rebuilt.sources)
    return ExtensionJobs(sources, link, compiles, list(map(before.stock_job, replaced)), batches)


def _patches(plan: Plan, extension: str, source: str = "") -> str:
    """Name what changes an extension, or one of its sources, for an error message."""
    assert plan.native
    users = plan.native.users
    causes = {OWN_CHANGES: [users.get(path, []) for path in plan.tree.source.compiled_from]}
    causes |= {outcome.patch.name: list(outcome.ways.values()) for outcome in plan.outcomes}

    def reaches(way: Rebuilt) -> bool:
        return way.extension == extension and (not source or source in way.sources)

    return ", ".join(name for name, own in causes.items() if any(map(reaches, chain(*own))))
