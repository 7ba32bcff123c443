"""Offers pip's CUDA compiler to the code that looks for a toolkit at run time.

Built wheels carry a copy of this file, so it imports nothing from enginekiln.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_ONE_SET = ("nvidia_cuda_runtime", "nvidia_cuda_nvcc", "nvidia_cuda_crt", "nvidia_nvvm")


def pips_toolkit(path: Iterable[str]) -> Path | None:
    """Return the folder of pip's CUDA toolkit on an import path, if its parts have one version."""
    for site in path:
        for nvcc in Path(site).glob("nvidia/cu*/bin/nvcc"):
            installed = dict(
                re.findall(r"(\w+)-(\d+\.\d+)\S*\.dist-info", " ".join(os.listdir(site)))
            )
            if len({installed.get(name) for name in _ONE_SET}) == 1:
                return nvcc.parent.parent.absolute()
    return None


def chosen_toolkit(path: Iterable[str], variables: Mapping[str, str]) -> Path | None:
    """Choose the toolkit that a variable names, or the host's, or pip's if only it fits."""
    if named := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        return Path(named)
    nvcc = shutil.which("nvcc", path=variables.get("PATH"))
    nvcc = nvcc or shutil.which("nvcc", path="/usr/local/cuda/bin")
    host, pips = Path(nvcc).parent.parent if nvcc else None, pips_toolkit(path)
    # The host's has programs that pip's lacks, such as cuobjdump.
    if not pips or (host and (host / f"lib64/libcudart.so.{pips.name[2:]}").exists()):
        return host
    return pips


def offer() -> None:
    """Set PATH and CUDA_HOME so that the engine finds nvcc and ninja."""
    # FlashInfer and SGLang call ninja by name, and an environment need not be active.
    _reach("ninja", Path(sysconfig.get_path("scripts")))
    chosen = chosen_toolkit(sys.path, os.environ)
    if chosen and chosen == pips_toolkit(sys.path):
        with suppress(OSError):  # Where nothing can be written, nothing can be compiled either.
            chosen = laid_out_as_usual(chosen)
        os.environ["CUDA_HOME"] = str(chosen)
    if chosen:
        # vLLM turns FlashInfer off unless nvcc is on the path.
        _reach("nvcc", chosen / "bin")


def _reach(program: str, folder: Path) -> None:
    """Add a folder to PATH, unless the program is found already."""
    if not shutil.which(program) and (folder / program).exists():
        os.environ["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + str(folder)


def laid_out_as_usual(pips: Path) -> Path:
    """Mirror pip's toolkit with the `lib64`, `stubs` and unversioned names that linkers expect."""
    links = {part: pips / part for part in ("bin", "include", "nvvm", "lib")}
    for library in sorted(pips.glob("lib/*")):
        links[f"lib64/{library.name}"] = library
        links.setdefault("lib64/" + re.sub(r"\.so\.[\d.]+$", ".so", library.name), library)
    if driver := _driver_library():
        links["lib64/stubs/libcuda.so"] = driver
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = Path(cache, "enginekiln/cuda", hashlib.sha256(repr(links).encode()).hexdigest()[:16])
    for name, target in links.items():
        if not (home / name).is_symlink():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Another process was faster.
                (home / name).symlink_to(target)
    return home


def _driver_library() -> Path | None:
    """Find libcuda without loading it. It lies beside NVML, which is safe to load before a fork."""
    with suppress(OSError):
        ctypes.CDLL("libnvidia-ml.so.1")
        mapped = re.search(r"(/.*)/libnvidia-ml\.so", Path("/proc/self/maps").read_text())
        if mapped and (driver := Path(mapped[1], "libcuda.so.1")).exists():
            return driver
    return None
