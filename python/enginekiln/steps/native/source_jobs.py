"""Describes the compile of each source of an extension, for the chosen GPUs."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from enginekiln.engines.external import FETCHED_CUTLASS
from enginekiln.gpu.arch import Archs
from enginekiln.gpu.nvidia.fatbin import chosen_target
from enginekiln.steps.compiler import JOB, SONAMES, Job, job_name
from enginekiln.steps.native import headers
from enginekiln.steps.native.cmake_targets import CMakeTargets, SourceFile
from enginekiln.steps.native.configuration import LIBRARIES, CompileCommand

# In messages, this stands among the names of patches for a fork's own changes.
OWN_CHANGES = "the source tree's changes"
# What nvcc makes of a file that the build gives no architecture.
_DEFAULT_CODE = ["compute_75"]
_GEMM_HEADERS = re.compile(r"cutlass/(gemm|epilogue)/")
_HOST_ONLY = "-fdevice-syntax-only"
# The memory of a usual compile and of one with CUTLASS's matrix products, and its rough time.
_USUAL_GB, _GEMM_GB = 4, 12
_SGLANG_GEMM_GB = 24  # sglang-kernel has many products in one source, which took over 17 GiB.
_MINUTES = {_USUAL_GB: 0.5, _GEMM_GB: 5, _SGLANG_GEMM_GB: 10}


class SourceJob(NamedTuple):
    """A job for a compiler, with only the files that it reads."""

    name: str
    source: str
    files: dict[str, bytes]  # The members of the job's archive.
    headers: list[str]  # The header sets that it needs.
    memory_gb: int


class ExtensionSources(NamedTuple):
    """The sources of one extension, and the GPUs to compile them for."""

    targets: CMakeTargets
    extension: str
    archs: Archs
    patches: Mapping[str, str]  # For errors: the names of the patches that reach each source.

    def __str__(self) -> str:
        """Say how much work it is to compile them all."""
        sizes = [memory_gb(source) for source in self.sources.values()]
        minutes = max(2, round(sum(_MINUTES[size] for size in sizes)))
        return f"{len(sizes)} sources, or roughly {minutes} minutes divided among the CPU's cores"

    @property
    def sources(self) -> dict[str, SourceFile]:
        return self.targets.extensions[self.extension]

    def object_job(self, path: str, is_joined: bool = False) -> SourceJob:
        """Describe the compile of one source into an object file."""
        patches = self.patches.get(path)
        job = Job(
            name=f"with {patches}, {path}" if patches else path,
            advice=advice_for(patches) if patches else "Build without compiling every extension.",
            commands=[(path, self.flags(path, is_joined))],
        )
        return self._packed(self.extension, path, job)

    def stock_job(self, path: str) -> SourceJob:
        """Describe the compiles that `joining.stock_source` reads. They need no GPU code."""
        flags = [flag for flag in self.flags(path, is_joined=True) if flag != _HOST_ONLY]
        plain = ["-O0", "-ffunction-sections", "-fdata-sections"]
        if path.endswith(".cu"):
            flags, plain = [*flags, _HOST_ONLY], [f"-Xcompiler={flag}" for flag in plain]
        unoptimized = [flag for flag in flags if not re.fullmatch(r"-O\w?", flag)] + plain
        job = Job(path, "", [(path, flags), (path, unoptimized)])
        return self._packed(f"stock/{self.extension}", path, job)

    def _packed(self, folder: str, path: str, job: Job) -> SourceJob:
        source = self.sources[path]
        files = {file: self.targets.files[file] for file in sorted(source.includes.files)}
        files[JOB] = job.render()
        name = job_name(f"{folder}/{path}")
        return SourceJob(name, path, files, self.header_sets([path]), memory_gb(source))

    def header_sets(self, paths: Sequence[str]) -> list[str]:
        """Name the sets of other projects' headers that some sources need."""
        includes = {path: self.sources[path].includes for path in paths}
        user = next((path for path, each in includes.items() if each.needs_cutlass), "")
        outside = {name for each in includes.values() for name in each.outside}
        return headers.sets_for(outside, user and self.targets.cutlass_of(user))

    def flags(self, path: str, is_joined: bool = False) -> list[str]:
        """Return the compiler's flags for one source."""
        command = self.sources[path].command
        flags = ["-O3", "-DNDEBUG", *command.options]
        flags += [f"-I{'site' * folder.startswith('/')}{folder}" for folder in command.includes]
        for name in self.header_sets([path]):
            for folder in headers.SETS[name].includes:
                flags += ["-isystem", f"site/{folder}"]
        if not path.endswith(".cu"):
            return [*flags, "-fPIC", "-isystem", "cuda/include"]
        flags += ["-Xcompiler=-fPIC", *_gpu_flags(command, self.archs)]
        # So that it can take the address of a kernel that stays in upstream's library.
        return flags + ["-device-entity-has-hidden-visibility=false"] * is_joined

    def cutlass(self, paths: Sequence[str]) -> str:
        """Return the version of CUTLASS that some sources are compiled with, if they use it."""
        names = (name for name in self.header_sets(paths) if name in headers.CUTLASS.values())
        return next(names, "").removeprefix("cutlass-")

    def needed_libraries(self, paths: Sequence[str]) -> list[str]:
        """List the libraries that the objects of some sources must be linked with."""
        uses_torch = headers.TORCH in self.header_sets(paths)
        uses_driver = any("cuda.h" in self.sources[path].includes.outside for path in paths)
        listed = self.targets.configuration.linked[self.extension]
        others = {LIBRARIES[item] for item in listed if item in LIBRARIES} - {"cuda", "cudart"}
        # The CUDA runtime is torch's, as upstream's is.
        names = ["cudart"] * (uses_torch or any(path.endswith(".cu") for path in paths))
        names += ["cuda"] * (uses_torch or uses_driver) + sorted(others)
        return ["libtorch.so"] * uses_torch + [SONAMES[name] for name in names]


def advice_for(patches: str) -> str:
    """Say what to do about sources that do not compile or link, given what has changed them."""
    return "Mend the source tree." if patches == OWN_CHANGES else "Mend the patch."


def memory_gb(source: SourceFile) -> int:
    """Return the memory to reserve for a source's compile."""
    if not any(map(_GEMM_HEADERS.match, source.includes.outside)):
        return _USUAL_GB
    return (
        _SGLANG_GEMM_GB
        if f"/{FETCHED_CUTLASS.folder}include" in source.command.includes
        else _GEMM_GB
    )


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
    return [f"-gencode=arch=compute_{number},code=sm_{number}", _HOST_ONLY]
