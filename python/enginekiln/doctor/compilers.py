"""The tools that the engines call at run time, against the compiles that a launch needs."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from enginekiln.doctor.environment import Environment
from enginekiln.doctor.finding import Finding
from enginekiln.doctor.first_launch import needed_compiles
from enginekiln.doctor.nvcc import Fault, nvcc_fault, offers_pips_tools
from enginekiln.doctor.programs import ask
from enginekiln.gpu.arch import Arch


def check_kernel_tools(
    environment: Environment, archs: list[Arch], variables: Mapping[str, str]
) -> Iterator[Finding]:
    if not environment.compiling:
        return
    needs = " and ".join(needed_compiles(environment, archs, variables))
    faults = [nvcc_fault(environment, archs, variables), _cxx_fault(variables)]
    if not shutil.which("ninja", path=variables.get("PATH")):
        if not shutil.which("ninja", path=environment.scripts):
            faults.append(Fault("there is no ninja on PATH", "pip install ninja"))
        elif not offers_pips_tools(environment):
            # The launch may well run in the active environment, though this does not.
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


def _cxx_fault(variables: Mapping[str, str]) -> Fault | None:
    # A shell runs it, so it may have arguments.
    words = variables.get("CXX", "c++").split()
    if words and shutil.which(words[0], path=variables.get("PATH")):
        return None
    if "CXX" in variables:
        return Fault(
            f"CXX is {variables['CXX']!r}, which is no C++ compiler", "correct or unset CXX"
        )
    return Fault("there is no C++ compiler (c++) on PATH", "install g++, or set CXX")


def check_triton_tools(environment: Environment, variables: Mapping[str, str]) -> Iterator[Finding]:
    """Triton compiles a Python extension before it runs its first kernel."""
    if "triton" not in environment.packages or not environment.servers:
        return
    # No shell runs it, so CC is one program's name.
    names = [variables["CC"]] if "CC" in variables else ["gcc", "clang"]
    found = (shutil.which(name, path=variables.get("PATH")) for name in names)
    if not (compiler := next(filter(None, found), None)):
        cause, fix = "neither gcc nor clang is on PATH", "install gcc, or set CC"
        if "CC" in variables:
            cause, fix = f"CC is {names[0]!r}, which is no program", "correct or unset CC"
        yield Finding("error", "compiler", f"Triton needs a C compiler, and {cause}", fix)
    more = os.pathsep.join(variables.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = (str(environment.include), *filter(None, more.split(os.pathsep)))
    if not any(os.path.exists(Path(folder, "Python.h")) for folder in folders):
        problem = f"Triton needs Python.h, which is not in {environment.include}"
        short = environment.version.rpartition(".")[0]
        fix = f"install this Python's headers, such as python{short}-dev"
        yield Finding("error", "compiler", problem, fix)
    elif compiler:
        command = [compiler, "-E", f"-I{environment.include}", "-xc", "-"]
        if failure := ask(command, variables, "#include <Python.h>\n").failure:
            problem = f"Triton needs a C compiler, and {compiler} fails on Python.h: {failure}"
            fix = "install gcc and the C library's headers, such as libc6-dev"
            yield Finding("error", "compiler", problem, fix)
