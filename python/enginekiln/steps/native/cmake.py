"""Runs CMake on an engine's build files, to learn which sources it compiles and how.

`configure.cmake` stands in for the compilers, torch and the network, so nothing is built.
"""

import hashlib
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic, processes
from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.base.text import decode, encode
from enginekiln.engines.external import EXTERNALS, FETCHED_CUTLASS, SUBPROJECTS
from enginekiln.gpu.arch import Arch
from enginekiln.steps.native.configuration import CompileCommand, Configuration

SourceFiles = Mapping[str, bytes]
Properties = dict[str, str]

# Each of these builds another repository's code.
EXTERNAL = ("cmake/external_projects/", "cmake/flashmla.cmake")
_SHIM = Path(__file__).with_name("configure.cmake")
# A stub with all that the build files ask of torch.
_TORCH = {
    "torch/__init__.py": "from . import _C, utils",
    "torch/_C.py": "_GLIBCXX_USE_CXX11_ABI = True",
    "torch/utils/__init__.py": "cmake_prefix_path = ''",
    "torch/utils/cpp_extension.py": "COMMON_NVCC_FLAGS = ['-D__CUDA_NO_HALF_OPERATORS__', "
    "'-D__CUDA_NO_HALF_CONVERSIONS__', '-D__CUDA_NO_BFLOAT16_CONVERSIONS__', "
    "'-D__CUDA_NO_HALF2_OPERATORS__', '--expt-relaxed-constexpr']",
}


class CMakeError(InputError):
    """CMake stopped on the build files. The message is its own."""


class Tools(NamedTuple):
    """The folder of the pinned CMake and its Python packages, and the CPU to configure for."""

    site: Path
    cpu: str = DEFAULT_CPU


def is_build_file(path: str) -> bool:
    """Say whether a file can change what CMake configures."""
    return path.endswith(("CMakeLists.txt", ".cmake", ".py"))


def configure(sources: SourceFiles, archs: Iterable[Arch], tools: Tools) -> Configuration:
    """Configure the build for some architectures. It is cached until a build file changes."""
    numbers = [f"{arch.major}{arch.minor}" for arch in archs]
    gencodes = " ".join(f"-gencode arch=compute_{n},code=sm_{n}" for n in numbers)
    digest = hashlib.sha256(gencodes.encode() + _SHIM.read_bytes() + Path(__file__).read_bytes())
    digest.update(repr(sorted(path.name for path in tools.site.glob("*.dist-info"))).encode())
    digest.update(tools.cpu.encode())
    for path in sorted(sources):
        digest.update(repr((path, is_build_file(path) and sources[path])).encode())

    def run_cmake(out: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            out.write_bytes(_configure(sources, gencodes, tools, Path(scratch).resolve()).render())

    saved = cached(cache_folder() / "cmake" / digest.hexdigest(), run_cmake)
    return Configuration.parse(saved.read_bytes())


def _configure(sources: SourceFiles, gencodes: str, tools: Tools, scratch: Path) -> Configuration:
    """Write the sources into `scratch`, run CMake there, and read what it reports."""
    root = scratch / "source"
    in_tree = [each for each in EXTERNALS if any(p.startswith(each.folder) for p in sources)]
    files = {**sources}
    files |= {path: _stub(path, sources[path]) for path in sources if path.startswith(EXTERNAL)}
    files |= {each.declared_in: sources[each.declared_in] for each in in_tree}
    files |= {"upstream.cmake": sources["CMakeLists.txt"], "CMakeLists.txt": _SHIM.read_bytes()}
    for path, data in files.items():
        atomic.write_bytes(root / path, data)
    for path, text in _TORCH.items():
        atomic.write_bytes(scratch / "site" / path, text.encode())
    program = tools.site.absolute() / "cmake/data/bin/cmake"
    command: processes.Command = [
        *(program, "-S", root, "-B", scratch / "build", "-G", "Unix Makefiles"),
        *("-DCMAKE_MAKE_PROGRAM=none", "-DCMAKE_BUILD_TYPE=Release", "-Wno-dev"),
        *(f"-DVLLM_PYTHON_EXECUTABLE={sys.executable}", f"-DGENCODES={gencodes}"),
        f"-DTARGET_CPU={tools.cpu}",
        *(f"-DFOLDER_OF_{each.fetched_as}={each.name}" for each in in_tree),
    ]
    folders = (scratch / "site", tools.site, tools.site / "flashinfer/data/cutlass/python")
    variables = {
        "PATH": os.environ.get("PATH", os.defpath),
        "PYTHONPATH": ":".join(str(folder.absolute()) for folder in folders),
        **dict.fromkeys(("PYTHONDONTWRITEBYTECODE", "PYTHONNOUSERSITE", "PYTHONUTF8"), "1"),
        "PYTHONHASHSEED": "0",
    }
    result = processes.run(command, env=variables)
    table = scratch / "build/targets.tsv"
    if not table.exists() or result.stderr.count(b"CMake Error") > 1:
        named = (log for log in scratch.glob("build/*.log") if log.name.encode() in result.stderr)
        logs = [log.read_bytes()[-600:] for log in sorted(named)]
        said = decode(b"\n".join([result.stderr[-1500:].strip(), *logs])).strip()
        said = said.replace("upstream.cmake", "CMakeLists.txt")
        raise CMakeError(said)
    written = {str(p.relative_to(root)): p for p in sorted(root.rglob("*")) if p.is_file()}
    generated = {
        name: decode(path.read_bytes())
        for name, path in written.items()
        if files.get(name) != path.read_bytes()
    }
    return _read_table(table.read_text().replace(f"{root}/", ""), generated)


def _stub(path: str, text: bytes) -> bytes:
    """Replace a file that builds another repository's code by one that records its flags."""
    variables = sorted(set(re.findall(r"\$\{(\w+_FLAGS)\}", decode(text))))
    return encode(f"skip_external([[{path}]] {' '.join(variables)})")


def _read_table(text: str, generated: dict[str, str]) -> Configuration:
    """Parse the table of targets, sources and properties that `configure.cmake` writes."""
    rows: dict[str, dict[str, Properties]] = {}
    for line in text.splitlines():
        target, source, name, value = line.split("\t", 3)
        rows.setdefault(target, {}).setdefault(source, {})[name] = value
    project = (about := rows.pop("")).pop("")
    fetched = {name: own["DECLARED"] for name, own in about.items() if "DECLARED" in own}
    external_flags = {
        path: re.findall(r"[^;\s]+", own["FLAGS"]) for path, own in about.items() if "FLAGS" in own
    }
    extensions, linked, installed, unsupported = {}, {}, {}, {}
    for name, files in rows.items():
        shared = files.pop("")
        extensions[name] = [_command(source, shared, own) for source, own in files.items()]
        linked[name] = sorted(set(shared["LINKED"].split(";")) - {"", "PRIVATE", "PUBLIC"})
        unsupported[name] = shared["UNSUPPORTED"].split("\t")
        if folder := shared["INSTALLED"]:
            installed[name] = f"{folder}/{shared['OUTPUT_NAME'] or name}"
    is_fetched = FETCHED_CUTLASS.fetched_as in fetched
    cutlass = FETCHED_CUTLASS.name if is_fetched else project["CUTLASS_REVISION"]
    return Configuration(
        extensions, generated, cutlass, linked, installed, fetched, external_flags, unsupported
    )


def _include_folder(folder: str) -> str:
    """Move a folder of another repository's CUTLASS to where its set of headers is unpacked."""
    for each in SUBPROJECTS:
        if folder.startswith(submodule := f"{each.folder}{each.cutlass}/"):
            return f"/{each.cutlass_pin}/{folder.removeprefix(submodule)}"
    return folder


def _command(source: str, target: Properties, own: Properties) -> CompileCommand:
    """Combine the properties of a target and of one of its sources into that source's command."""
    language = "CUDA" if source.endswith(".cu") else "CXX"

    def listed(name: str) -> list[str]:
        text = re.sub(
            r"\$<\$<COMPILE_LANGUAGE:(\w+)>:([^>]*)>",
            lambda match: match[2] if match[1] == language else "",
            f"{target[name]};{own[name]}",
        )
        if "$<" in text:
            raise InputError(
                f"the build files give {source} a generator expression that enginekiln cannot "
                f"evaluate: {text}. Use an if() instead."
            )
        return [item for item in text.split(";") if item]

    flags = (target[f"CMAKE_{language}_FLAGS"], target["COMPILE_FLAGS"], own["COMPILE_FLAGS"])
    options = [f"-std=c++{target['CMAKE_CXX_STANDARD']}", *shlex.split(" ".join(flags))]
    options += [word for option in listed("COMPILE_OPTIONS") for word in option.split()]
    options += [f"-D{name.removeprefix('-D')}" for name in listed("COMPILE_DEFINITIONS")]
    if target["LIMITED_API"]:
        minor = int(target["LIMITED_API"].partition(".")[2] or 0)
        options.append(f"-DPy_LIMITED_API={f'0x03{minor:02x}0000' if minor else 3}")
    gpu_code = re.findall(r"-gencode[ =]arch=\w+,code=(\w+)", " ".join(options))
    others = [o for o in options if not o.startswith(("-gencode", "arch=compute_", "-I/cuda/"))]
    includes = list(map(_include_folder, listed("INCLUDE_DIRECTORIES")))
    return CompileCommand(source, others, includes, list(dict.fromkeys(gpu_code)))
