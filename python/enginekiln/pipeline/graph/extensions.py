"""The steps that rebuild an engine's extensions: by a join, or whole."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from enginekiln.base.folders import lock_path
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.pin import read_lock
from enginekiln.gpu.arch import ARCHITECTURES, Archs
from enginekiln.pipeline.graph.compiles import COMPILED, compile_job, gcc_for
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.step import Argument, Data, Output, Step, Tool
from enginekiln.steps.native import fallback, header_lists, headers
from enginekiln.steps.native.changes import NativeChanges
from enginekiln.steps.native.jobs import ExtensionJobs
from enginekiln.steps.native.linking import REQUEST
from enginekiln.steps.native.unlisted_headers import HeaderQuery
from enginekiln.steps.overlay import OVERLAY

# The files of enginekiln that each slow step runs, beside steps/compiler.py.
_TRYING = "steps/native/trial_compile.py"
_LISTING = [_TRYING, "steps/native/header_lists.py"]
_BATCHING = ["steps/native/batches.py"]
_DESCRIBING = [_TRYING, "gpu/elf.py"]
_DESCRIBING += [f"steps/native/joining/{name}.py" for name in ("objects", "stock_source")]


def compile_extensions(
    package: Package, archs: Archs, applied: Step, pruned: Output
) -> list[Output]:
    """Compile and link the extensions that the step `applied` wrote jobs for."""
    extensions = package.jobs(archs)
    jobs = [job for each in extensions for job in (*each.compiles, *each.stock)]
    names = {name for job in jobs for name in job.headers}
    names |= {name for each in extensions for batch in each.batches for name in batch.headers}
    archives = _header_archives(package, names, extensions[0].sources.targets.files)
    builds = (_Build(package, archs, work, applied, pruned, archives) for work in extensions)
    return [overlay for build in builds for overlay in build.overlays()]


class _Build(NamedTuple):
    """Makes the steps for one extension."""

    package: Package
    archs: Archs
    work: ExtensionJobs
    applied: Step
    pruned: Output
    archives: Mapping[str, Output]  # Of each set of headers.

    @property
    def name(self) -> str:
        return self.work.sources.extension

    def overlays(self) -> list[Output]:
        """Return the overlay of a whole compile, or those of a join and of its fallback."""
        objects = [
            self._compile(
                Output(self.applied, f"{job.name}.zip"), job.source, job.headers, job.memory_gb
            )
            for job in self.work.compiles
        ]
        link = Output(self.applied, f"{self.name}.json")
        arguments: dict[str, Argument] = {"link": link, "objects": objects}
        if self.work.link.rebuilt.way == "whole":
            return [self._link("link", "link_whole", arguments).output]
        arguments["stock"] = self._stock()
        if self.work.batches:
            arguments["sources"] = Output(self.applied, f"{self.name}.{fallback.SOURCES}")
        joined = replace(self._link("link", "join", arguments), outputs=[OVERLAY, REQUEST])
        return [joined.output, *([self._fallback(joined)] if self.work.batches else [])]

    def _compile(self, job: Output, what: str, sets: Sequence[str], memory_gb: int) -> Output:
        shared = [self.archives[name] for name in sets]
        return compile_job(job, shared, self.package.spec.target.on(*self.archs), what, memory_gb)

    def _link(self, action: str, function: str, arguments: Mapping[str, Argument]) -> Step:
        target = self.package.spec.target.on(*self.archs)
        return Step(
            step_name(self.package.name, self.archs, f"{action}.{self.name}"),
            f"native.linking.{function}",
            {**arguments, "pruned": self.pruned, "target": target, "gcc": gcc_for(target)},
            f"Linking {self.name}",
            [OVERLAY],
            memory_gb=2,
        )

    def _stock(self) -> list[Output]:
        """Describe each replaced source as it was before the patches."""
        described = []
        for job in self.work.stock:
            archive = Output(self.applied, f"{job.name}.zip")
            step = self._compile(
                archive, f"the unpatched {job.source}", job.headers, job.memory_gb
            ).step
            step = _running(step, "native.joining.stock_source.describe", _DESCRIBING)
            described.append(replace(step, outputs=[f"{job.name}.json"]).output)
        return described

    def _fallback(self, joined: Step) -> Output:
        """Compile and link all sources, if the step `joined` asks for that."""
        request, names = Output(joined, REQUEST), [batch.name for batch in self.work.batches]
        target = self.package.spec.target.on(*self.archs)
        written = Step(
            step_name(self.package.name, self.archs, f"fallback.{self.name}"),
            "native.fallback.write_batches",
            {"request": request, "cmake": Tool("cmake"), "target": target, "names": names},
            f"Preparing all of {self.name}, if its join is not proven",
            [fallback.LINK, *(f"{name}.zip" for name in names)],
            condition=request,
        )
        compiled = []
        for number, batch in enumerate(self.work.batches, 1):
            job = Output(written, f"{batch.name}.zip")
            what = f"what is needed of part {number} of {len(names)} of {self.name}"
            step = self._compile(job, what, batch.headers, batch.memory_gb).step
            step = _running(step, "native.batches.compile_batch", _BATCHING)
            compiled.append(replace(step, condition=job).output)
        arguments: dict[str, Argument] = {"link": written.output, "batches": compiled}
        linked = self._link("fallback_link", "link_whole", arguments)
        return replace(linked, condition=written.output).output


def _running(step: Step, function: str, code: Sequence[str]) -> Step:
    """Make a compile step call another function, which takes the same arguments."""
    return replace(step, function=function, code=[*step.code, *code])


def unlisted_headers(package: Package, changes: NativeChanges) -> dict[str, list[str]]:
    """Ask the compiler what the release's sources read, if the patches change a header.

    The answer decides which steps there are, so this runs while the graph is made.
    """
    query = HeaderQuery(changes, ARCHITECTURES[-1:])
    if not query.is_needed():
        return {}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in query.job().items():
            archive.writestr(zipfile.ZipInfo(name), data)
    target = package.spec.target
    shared = _header_archives(package, query.header_sets(), changes.stock.files)
    step = Step(
        step_name(package.name, (), "readers"),
        "native.header_lists.list_readers",
        {
            "job": Data("sources.zip", packed.getvalue()),
            "headers": list(shared.values()),
            "cuda": Tool("cuda"),
            "gcc": gcc_for(target),
        },
        f"Listing the headers of each source, once for {package.spec.release}",
        [header_lists.READERS],
        COMPILED,
        code=["steps/compiler.py", *_LISTING],
    )
    return query.also_read(package.runner.path(step.output).read_bytes())


def _header_archives(
    package: Package, names: Iterable[str], tree: Mapping[str, bytes]
) -> dict[str, Output]:
    """Pack sets of headers. torch's are those of the lane, with the `tree`'s fixes applied."""
    fixes = [data for path, data in tree.items() if path.startswith(headers.TORCH_FIXES)]
    return {name: _pack_headers(package, name, fixes) for name in sorted(names)}


def _pack_headers(package: Package, name: str, torch_fixes: list[bytes]) -> Output:
    step = Step(
        step_name(package.name, (), f"headers.{name}"),
        "native.headers.pack_python",
        {"python": Tool("python")},
        f"Packing the headers of {name}",
        [headers.ARCHIVE],
        package.cache,
    )
    if name == headers.PYTHON:
        return step.output
    wanted = headers.SETS[name]
    pins = [pin for lock in wanted.locks for pin in read_lock(lock_path(lock, DEFAULT_CPU))]
    if name in headers.FROM_GIT:
        pins = list(package.spec.release.externals)
    elif not pins:
        pins = list(lock_of(package.spec, package.patches).runtime)
    fixes = torch_fixes if name == headers.TORCH else []
    arguments: dict[str, Argument] = {
        "name": name,
        "wheels": [pin for pin in pins if pin.name in wanted.packages],
        "fixes": [Data(f"{index}.patch", data) for index, data in enumerate(fixes)],
    }
    return replace(step, function="native.headers.pack", arguments=arguments).output
