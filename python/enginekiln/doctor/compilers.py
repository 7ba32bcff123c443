"""Checks the tools with which the engines and Triton compile kernels at run time."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from enginekiln.doctor import flashinfer
from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.doctor.nvcc import Fault, nvcc_fault, offers_pips_tools
from enginekiln.doctor.probing import probe
from enginekiln.engines import ENGINES
from enginekiln.engines.engine import Launch
from enginekiln.gpu.arch import Arch


def _needed_compiles(environment: Environment, archs: list[Arch]) -> Iterator[str]:
    """Name the kernels that a launch with default settings must compile, as none is prebuilt."""
    for arch in archs or (None,):
        for engine in environment.servers or environment.engines:
            launch = Launch(arch, os.environ, environment.packages, engine.read_text)
            for kernels in ENGINES[engine.name].compiles_at_launch(launch):
                found = (flashinfer.has_prebuilt(environment, p, arch) for p in kernels.patterns)
                if not (kernels.patterns and all(found)):
                    yield kernels.what


def check_kernel_tools(environment: Environment, archs: list[Arch]) -> Iterator[Finding]:
    """Check nvcc, the C++ compiler and ninja. A fault is an error only if a launch needs them."""
    if not environment.compiling:
        return
    needs = " and ".join(dict.fromkeys(_needed_compiles(environment, archs)))
    faults = [nvcc_fault(environment, archs), _cxx_fault()]
    if not shutil.which("ninja"):
        if not shutil.which("ninja", path=environment.scripts):
            faults.append(Fault("there is no ninja on PATH", "pip install ninja"))
        elif not offers_pips_tools(environment):
            # Only a warning, because the user may activate the environment before the launch.
            problem = f"ninja is in {environment.scripts}, which is not on PATH"
            yield Finding("warning", "compiler", problem, "activate the environment before launch")
    for fault in filter(None, faults):
        if fault.stops_prebuilt:
            level, result = "error", ""
        elif needs:
            level, result = "error", f". A launch must compile {needs}"
        else:
            level, result = "warning", ". The defaults need no compile, but other settings may"
        yield Finding(level, "compiler", fault.problem + result, fault.fix)


def _cxx_fault() -> Fault | None:
    # A shell runs CXX, so it may have arguments.
    words = (cxx := os.environ.get("CXX", "c++")).split()
    if words and shutil.which(words[0]):
        return None
    if "CXX" in os.environ:
        return Fault(f"CXX is {cxx!r}, which is no C++ compiler", "correct or unset CXX")
    return Fault("there is no C++ compiler (c++) on PATH", "install g++, or set CXX")


def check_triton_tools(environment: Environment) -> Iterator[Finding]:
    """Check the C compiler and Python.h. Triton compiles an extension before its first kernel."""
    if "triton" not in environment.packages or not environment.servers:
        return
    # No shell runs CC, so it is one program's name.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not (compiler := next(filter(None, map(shutil.which, names)), None)):
        cause, fix = "neither gcc nor clang is on PATH", "install gcc, or set CC"
        if "CC" in os.environ:
            cause, fix = f"CC is {names[0]!r}, which is no program", "correct or unset CC"
        yield Finding("error", "compiler", f"Triton needs a C compiler, and {cause}", fix)
    more = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = (str(environment.include), *filter(None, more.split(os.pathsep)))
    if not any(os.path.exists(Path(folder, "Python.h")) for folder in folders):
        problem = f"Triton needs Python.h, which is not in {environment.include}"
        fix = f"install this Python's headers, such as python{environment.short_version}-dev"
        yield Finding("error", "compiler", problem, fix)
    elif compiler:
        command = [compiler, "-E", f"-I{environment.include}", "-xc", "-"]
        if failure := probe(command, "#include <Python.h>\n").failure:
            problem = f"Triton needs a C compiler, and {compiler} fails on Python.h: {failure}"
            fix = "install gcc and the C library's headers, such as libc6-dev"
            yield Finding("error", "compiler", problem, fix)


def _triton_ptxas(triton: Installed, arch: Arch) -> tuple[str, list[str]]:
    """Return the variable that chooses Triton's ptxas for a GPU, and the paths that it tries."""
    # Since 3.6, Triton has a second ptxas for Blackwell and later.
    folder = triton.folder / "backends/nvidia/bin"
    is_second = arch.major >= 10 and os.path.exists(folder / "ptxas-blackwell")
    name = "ptxas-blackwell" if is_second else "ptxas"
    variable = f"TRITON_{name.upper().replace('-', '_')}_PATH"
    return variable, [*filter(None, [os.environ.get(variable)]), str(folder / name)]


def check_triton_ptxas(environment: Environment, archs: list[Arch]) -> Iterator[Finding]:
    """Check that the ptxas with which Triton assembles every kernel knows each GPU."""
    if not (environment.servers and (triton := environment.packages.get("triton"))):
        return
    for arch in archs:
        variable, paths = _triton_ptxas(triton, arch)
        # Triton takes the first one that runs.
        answers = ((path, probe([path, "--help"])) for path in paths)
        ptxas, answer = next((each for each in answers if not each[1].failure), ("", None))
        target = f"sm_{arch.major}{arch.minor}{'a' if arch.major >= 9 else ''}"
        fix = f"set {variable} to the ptxas of a CUDA toolkit that supports {arch}"
        if answer and target not in re.findall(r"sm_\w+", answer.output):
            problem = f"Triton's ptxas ({ptxas}) does not know {target}, so no kernel compiles"
            yield Finding("error", "compiler", problem, fix)
        elif not answer and os.path.isdir(triton.folder / "backends/nvidia"):
            problem = f"Triton has no ptxas that runs: it tries {' and '.join(paths)}"
            yield Finding("error", "compiler", problem, fix)
