"""A plan's native work, as a recipe for each source and a link for each extension."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.text import decode
from enginekiln.gpu.arch import Archs
from enginekiln.gpu.nvidia.fatbin import chosen_target
from enginekiln.steps.compiler import PLAN, SONAMES
from enginekiln.steps.native import headers
from enginekiln.steps.native.choice import Choice, Extension, library_path
from enginekiln.steps.native.linking import Link
from enginekiln.steps.native.recipe import LIBRARIES, Unit
from enginekiln.steps.native.survey import Source, Survey
from enginekiln.steps.plan import Plan
from enginekiln.wheels.archive import Member, write_archive
from enginekiln.wheels.manifest import Rebuilt

# What nvcc makes of a file that the build gives no architecture.
_DEFAULT_CODE = ["compute_75"]
_GEMM_HEADERS = re.compile(r"cutlass/(gemm|epilogue)/")
_ASKED = "that was asked for"


class Compile(NamedTuple):
    source: str
    files: dict[str, bytes]  # The recipe.
    headers: list[str]
    memory_gb: int

    def write(self, path: Path) -> None:
        write_archive(path, (Member.compress(*file, level=1) for file in self.files.items()))


class Job(NamedTuple):
    link: Link
    compiles: list[Compile]


def torch_fixes(chosen: Choice) -> dict[str, bytes]:
    files = chosen.patched.files
    return {path: files[path] for path in files if path.startswith(headers.TORCH_FIXES)}


def jobs_of(plan: Plan, everything: bool) -> Iterator[Job]:
    """With `everything`, each extension that can be is compiled whole, stale or not."""
    chosen = plan.native
    if not chosen:
        return
    for extension in chosen.extensions:
        rebuilt = chosen.rebuilt.get(extension.name)
        if everything and not extension.obstacle:
            rebuilt = Rebuilt(extension.name, "whole", _ASKED, [], [])
        if rebuilt:
            yield _job(plan, chosen, extension, rebuilt)


def _job(plan: Plan, chosen: Choice, extension: Extension, rebuilt: Rebuilt) -> Job:
    name, archs, survey = extension.name, plan.target.archs, chosen.patched
    is_joined = rebuilt.way == "joined"
    if not is_joined:
        # Alone in its library, a source needs no host code for other GPUs.
        survey = Survey(survey.written, chosen.tools, archs)
        rebuilt = rebuilt._replace(sources=list(survey.extensions[name]))
    sources = [survey.extensions[name][path] for path in rebuilt.sources]
    compiles = [_compile(plan, survey, name, source, is_joined) for source in sources]
    sets = {header_set for each in compiles for header_set in each.headers}
    cutlass = next(iter(sets & set(headers.CUTLASS.values())), "").removeprefix("cutlass-")
    linked = [SONAMES[LIBRARIES[item]] for item in survey.recipe.linked[name] if item in LIBRARIES]
    included = {header for source in sources for header in source.closure.outside}
    # The CUDA runtime is torch's, as upstream's is.
    needed = ["libtorch.so"] * (headers.TORCH in sets)
    is_cuda = bool(needed) or any(path.endswith(".cu") for path in rebuilt.sources)
    needed += [SONAMES["cudart"]] * is_cuda
    needed += [SONAMES["cuda"]] * (headers.TORCH in sets or "cuda.h" in included)
    needed += [soname for soname in linked if soname not in (SONAMES["cuda"], SONAMES["cudart"])]
    notice = " ".join(
        f"{name} is compiled {part}: no registry has their sources."
        for part in extension.lacks
        if not is_joined and any(str(arch) in part.archs for arch in archs)
    )
    stock = chosen.stock.extensions[name] if is_joined else {}
    replaced = [path for path in (*rebuilt.sources, *rebuilt.removed) if path in stock]
    read = {file for path in replaced for file in stock[path].closure.files}
    changed = {file for file in read if chosen.stock.files[file] != survey.files.get(file)}
    link = Link(
        library_path(plan.tree.source, name),
        rebuilt._replace(cutlass=cutlass),
        list(dict.fromkeys(needed)),
        _patches(plan, name),
        notice,
        list(stock),
        replaced,
        "\n".join(decode(chosen.stock.files[file]) for file in sorted({*replaced, *changed})),
    )
    return Job(link, compiles)


def _patches(plan: Plan, extension: str, source: str = "") -> str:
    """Those that reach it, for an error."""
    names = [
        step.patch.name
        for step in plan.steps
        if any(
            way.extension == extension and (not source or source in way.sources)
            for ways in step.ways.values()
            for way in ways
        )
    ]
    return ", ".join(names)


def _gpu_flags(unit: Unit, archs: Archs) -> list[str]:
    codes = []
    for arch in archs:
        if target := chosen_target(unit.gpu_code or _DEFAULT_CODE, arch):
            kind, _, number = target.partition("_")
            # PTX is compiled now, as the driver would at the first request.
            is_open = kind == "compute" and number.isdigit()
            codes.append((number, f"{arch.major}{arch.minor}" if is_open else number))
    flags = [f"-gencode=arch=compute_{ptx},code=sm_{code}" for ptx, code in dict.fromkeys(codes)]
    if flags:
        return flags
    # Other sources may call its host code. What this gives for the GPU is pruned.
    number = unit.gpu_code[0].partition("_")[2]
    return [f"-gencode=arch=compute_{number},code=sm_{number}", "-fdevice-syntax-only"]


def _compile(
    plan: Plan, survey: Survey, extension: str, source: Source, is_joined: bool
) -> Compile:
    unit, closure = source
    sets = headers.sets_for(
        closure.outside, survey.recipe.cutlass if closure.needs_cutlass else None
    )
    flags = ["-O3", "-DNDEBUG", *unit.options]
    flags += [f"-I{'site' * folder.startswith('/')}{folder}" for folder in unit.includes]
    for folder in (folder for name in sets for folder in headers.SETS[name].includes):
        flags += ["-isystem", f"site/{folder}"]
    if unit.source.endswith(".cu"):
        flags += ["-Xcompiler=-fPIC", *_gpu_flags(unit, plan.target.archs)]
        # So that it can take the address of a kernel that stays in upstream's library.
        flags += ["-device-entity-has-hidden-visibility=false"] * is_joined
    else:
        flags += ["-fPIC", "-isystem", "cuda/include"]
    patches = _patches(plan, extension, unit.source)
    described = {
        "name": f"with {patches}, {unit.source}" if patches else unit.source,
        "advice": "Mend the patch." if patches else "Build without compiling every extension.",
        "units": [(unit.source, flags)],
        "libraries": None,
    }
    files = {path: survey.files[path] for path in sorted(closure.files)}
    memory_gb = 12 if any(map(_GEMM_HEADERS.match, closure.outside)) else 4
    return Compile(unit.source, files | {PLAN: json.dumps(described).encode()}, sets, memory_gb)
