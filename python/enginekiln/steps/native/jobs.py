"""Turns a plan's native changes into compile jobs, and a link for each extension."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.gpu.arch import Archs
from enginekiln.gpu.nvidia.fatbin import chosen_target
from enginekiln.steps.compiler import JOB, SONAMES, Job, job_name
from enginekiln.steps.native import headers
from enginekiln.steps.native.changes import Extension, NativeChanges, library_path
from enginekiln.steps.native.cmake_targets import CMakeTargets, SourceFile
from enginekiln.steps.native.configuration import LIBRARIES, CompileCommand
from enginekiln.steps.native.linking import Link
from enginekiln.steps.plan import Plan
from enginekiln.wheels.archive import write_files
from enginekiln.wheels.manifest import Rebuilt

# What nvcc makes of a file that the build gives no architecture.
_DEFAULT_CODE = ["compute_75"]
_GEMM_HEADERS = re.compile(r"cutlass/(gemm|epilogue)/")
_ASKED = "that was asked for"


class SourceJob(NamedTuple):
    """The compile of one source into an object file."""

    name: str
    source: str
    files: dict[str, bytes]  # The members of the job's archive.
    headers: list[str]  # The header sets that it needs.
    memory_gb: int


class ExtensionJobs(NamedTuple):
    """The compiles of one extension, and its link."""

    link: Link
    compiles: list[SourceJob]


def write_jobs(plan: Plan, everything: bool, expected: Collection[str], out: Path) -> None:
    """Write `EXTENSION.json` for each link, and `NAME.zip` for each expected compile job.

    Bazel's targets for several architectures expect the jobs of all. Those not needed stay empty.
    """
    archives = {name: {JOB: Job("", "", [], None).render()} for name in expected}
    for link, compiles in jobs_of(plan, everything):
        (out / f"{link.rebuilt.extension}.json").write_bytes(link.render())
        for job in compiles:
            if job.name not in expected:
                raise InputError(
                    f"{job.source} is only compiled for this choice of architectures, which "
                    "Bazel cannot know beforehand. Build it with `enginekiln build`."
                )
            archives[job.name] = job.files
    for name, files in archives.items():
        write_files(out / f"{name}.zip", files)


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
            yield _job(plan, changes, extension, rebuilt)


def _job(
    plan: Plan, changes: NativeChanges, extension: Extension, rebuilt: Rebuilt
) -> ExtensionJobs:
    """Describe the compiles and the link of one extension."""
    name, archs, targets = extension.name, plan.target.archs, changes.patched
    is_joined = rebuilt.way == "joined"
    if not is_joined:
        # Alone in its library, a source needs no host code for other GPUs.
        targets = CMakeTargets(targets.written, changes.tools, archs)
        rebuilt = rebuilt._replace(sources=list(targets.extensions[name]))
    sources = [targets.extensions[name][path] for path in rebuilt.sources]
    compiles = [_compile(plan, targets, name, source, is_joined) for source in sources]
    sets = {header_set for each in compiles for header_set in each.headers}
    cutlass = next(iter(sets & set(headers.CUTLASS.values())), "").removeprefix("cutlass-")
    linked = [
        SONAMES[LIBRARIES[item]] for item in targets.configuration.linked[name] if item in LIBRARIES
    ]
    included = {header for source in sources for header in source.includes.outside}
    # The CUDA runtime is torch's, as upstream's is.
    needed = ["libtorch.so"] * (headers.TORCH in sets)
    is_cuda = bool(needed) or any(path.endswith(".cu") for path in rebuilt.sources)
    needed += [SONAMES["cudart"]] * is_cuda
    needed += [SONAMES["cuda"]] * (headers.TORCH in sets or "cuda.h" in included)
    needed += [soname for soname in linked if soname not in (SONAMES["cuda"], SONAMES["cudart"])]
    notice = " ".join(
        f"{name} is compiled {project}: no registry has their sources."
        for project in extension.missing
        if not is_joined and any(str(arch) in project.archs for arch in archs)
    )
    stock = changes.stock.extensions[name] if is_joined else {}
    replaced = [path for path in (*rebuilt.sources, *rebuilt.removed) if path in stock]
    read = {file for path in replaced for file in stock[path].includes.files}
    changed = {file for file in read if changes.stock.files[file] != targets.files.get(file)}
    link = Link(
        library_path(plan.tree.source, name),
        rebuilt._replace(cutlass=cutlass),
        [job.name for job in compiles],
        list(dict.fromkeys(needed)),
        _patches(plan, name),
        notice,
        list(stock),
        replaced,
        "\n".join(decode(changes.stock.files[file]) for file in sorted({*replaced, *changed})),
    )
    return ExtensionJobs(link, compiles)


def _patches(plan: Plan, extension: str, source: str = "") -> str:
    """Name the patches that reach an extension, or one of its sources, for an error message."""
    names = []
    for outcome in plan.outcomes:
        own = [way for ways in outcome.ways.values() for way in ways if way.extension == extension]
        if any(not source or source in way.sources for way in own):
            names.append(outcome.patch.name)
    return ", ".join(names)


def _gpu_flags(command: CompileCommand, archs: Archs) -> list[str]:
    """Return nvcc's flags for the code that each GPU would get from upstream's build."""
    codes = []
    for arch in archs:
        if target := chosen_target(command.gpu_code or _DEFAULT_CODE, arch):
            kind, _, number = target.partition("_")
            # PTX is compiled now, as the driver would at the first request.
            is_ptx = kind == "compute" and number.isdigit()
            codes.append((number, f"{arch.major}{arch.minor}" if is_ptx else number))
    flags = [f"-gencode=arch=compute_{ptx},code=sm_{code}" for ptx, code in dict.fromkeys(codes)]
    if flags:
        return flags
    # Other sources may call its host code. What this gives for the GPU is pruned.
    number = command.gpu_code[0].partition("_")[2]
    return [f"-gencode=arch=compute_{number},code=sm_{number}", "-fdevice-syntax-only"]


def _compile(
    plan: Plan, targets: CMakeTargets, extension: str, source: SourceFile, is_joined: bool
) -> SourceJob:
    """Describe the compile of one source, with only the files that it reads."""
    command, includes = source.command, source.includes
    sets = headers.sets_for(
        includes.outside, targets.configuration.cutlass if includes.needs_cutlass else None
    )
    flags = ["-O3", "-DNDEBUG", *command.options]
    flags += [f"-I{'site' * folder.startswith('/')}{folder}" for folder in command.includes]
    for folder in (folder for name in sets for folder in headers.SETS[name].includes):
        flags += ["-isystem", f"site/{folder}"]
    if command.source.endswith(".cu"):
        flags += ["-Xcompiler=-fPIC", *_gpu_flags(command, plan.target.archs)]
        # So that it can take the address of a kernel that stays in upstream's library.
        flags += ["-device-entity-has-hidden-visibility=false"] * is_joined
    else:
        flags += ["-fPIC", "-isystem", "cuda/include"]
    patches = _patches(plan, extension, command.source)
    job = Job(
        name=f"with {patches}, {command.source}" if patches else command.source,
        advice="Mend the patch." if patches else "Build without compiling every extension.",
        commands=[(command.source, flags)],
        libraries=None,
    )
    files = {path: targets.files[path] for path in sorted(includes.files)}
    memory_gb = 12 if any(map(_GEMM_HEADERS.match, includes.outside)) else 4
    name = job_name(f"{extension}/{command.source}")
    return SourceJob(name, command.source, files | {JOB: job.render()}, sets, memory_gb)
