"""Checks that the loader can find every library that the engine and its requirements link to."""

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import cast

from enginekiln.doctor.environment import Environment, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.doctor.probing import probe
from enginekiln.gpu import elf
from enginekiln.wheels.shared_files import required_names

# The driver has a check of its own, and is often absent where an environment is prepared.
_DRIVER = re.compile(r"lib(cuda|nvcuvid|nvidia-.*)\.so")
# The libraries that torch brings, in its own wheel and in NVIDIA's.
_WITH_TORCH = re.compile(r"lib(torch|c10|cu(blas|dart|dnn|fft|rand|solver|sparse|tensor)|nccl|nv)")
_ROCM = re.compile(r"lib(amdhip|amd_|hip|hsa-|MIOpen|rccl|roc(blas|fft|m_|rand|s[op]|t[rx]|prof))")
# Packages other than the engines and torch link to these only in parts that they load on request.
_OPTIONAL = re.compile(
    r"lib(av[a-z]+|sw[a-z]+|heif|sox|python3.*"  # Video, audio and pictures.
    r"|fabric|ibverbs|mlx5|rdmacm|mpi|oshmem|pmix|uc[mpst]"  # Clusters.
    r"|tbb)\.so|libgomp\.so\.1\.0\.0"  # Numba's other thread pools.
)
_DEBIAN_PACKAGES = {"libz.so.1": "zlib1g", "libgcc_s.so.1": "libgcc-s1", "libGL.so.1": "libgl1"}
# The environment's own loader knows best where to look. This prints the names that it cannot load.
_LOAD_SCRIPT = """
import ctypes, sys
for name in sys.argv[1:]:
    try:
        ctypes.CDLL(name)
    except OSError:
        print(name)
"""


def _libraries_of(package: Installed) -> list[Path]:
    return [package.site / path for path in package.record if elf.is_library(Path(path).name)]


def _needs(library: Path) -> list[str]:
    """List what a library links to, except what lies in the folders that it names itself."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data[: len(elf.MAGIC)] != elf.MAGIC:
                return []
            needs = elf.dynamic_needs(cast(bytes, data))
    except (OSError, ValueError):  # It is missing, empty or damaged.
        return []

    def expanded(path: str) -> str:
        return re.sub(r"\$(ORIGIN\b|\{ORIGIN})", lambda _: str(library.parent), path)

    def is_in_place(name: str) -> bool:
        # A name with a slash is a path, and is not searched for. A joined library has one.
        places = [name] if "/" in name else [os.path.join(folder, name) for folder in folders]
        return any(map(os.path.exists, places))

    folders = [expanded(folder) for path in needs.search_paths for folder in path.split(":")]
    return [name for name in map(expanded, needs.libraries) if not is_in_place(name)]


def _with_requirements(environment: Environment, names: Iterable[str]) -> list[Installed]:
    """List these packages, and all that they require, as far as they are installed."""
    found: dict[str, Installed] = {}
    for name in (waiting := list(names)):
        if name not in found and (package := environment.packages.get(name)):
            found[name] = package
            waiting += sorted(required_names(package.distribution.requires or ()))
    return list(found.values())


def _install_advice(library: str) -> str:
    if _WITH_TORCH.match(library) or "/" in library:
        return "install the bundle's requirements.txt again, with --force-reinstall"
    if _ROCM.match(library):
        return "install the ROCm release that torch is built for, or add it to LD_LIBRARY_PATH"
    stem, _, version = library.partition(".so.")
    package = _DEBIAN_PACKAGES.get(library, stem + version)
    return f"install the package that has it (on Debian, try {package}), or set LD_LIBRARY_PATH"


def _is_essential(environment: Environment, package: Installed, library: str) -> bool:
    """Say whether a package fails at launch if no wheel and no system folder has this library."""
    is_core = package.name == "torch" or package in environment.engines
    if _DRIVER.match(library):
        return False
    if _ROCM.match(library):  # Other packages ship builds for both vendors.
        return is_core
    if _WITH_TORCH.match(library):
        # Other packages ship builds for several versions of CUDA. And a torch that was not
        # installed from a wheel does not list its libraries.
        torch = environment.packages.get("torch")
        return bool(is_core and torch and _libraries_of(torch))
    return is_core or not _OPTIONAL.match(library)


def check_libraries(environment: Environment, lock: Collection[str]) -> Iterator[Finding]:
    """Report each linked library that neither a wheel nor the system has."""
    engines = [engine.name for engine in environment.engines]
    # One wheel loads another's library before its own, as torch does with NVIDIA's.
    in_wheels = (path for each in environment.packages.values() for path in _libraries_of(each))
    present = {path.name for path in in_wheels if os.path.exists(path)}
    users: dict[str, list[str]] = defaultdict(list)
    for package in _with_requirements(environment, [*engines, *lock]):
        needed = {name for library in _libraries_of(package) for name in _needs(library)}
        for name in needed - present:
            if _is_essential(environment, package, name):
                users[name].append(package.name)
    if not users:
        return
    answer = probe([environment.python, "-ISc", _LOAD_SCRIPT, *sorted(users)])
    if answer.failure:
        problem = f"{environment.python} fails to load the system's libraries: {answer.failure}"
        yield Finding("error", "libraries", problem, "check LD_LIBRARY_PATH and LD_PRELOAD")
    for name in filter(users.__contains__, answer.output.splitlines()):
        problem = f"{name} cannot be loaded, and is needed by {', '.join(users[name][:5])}"
        yield Finding("error", "libraries", problem, _install_advice(name))
