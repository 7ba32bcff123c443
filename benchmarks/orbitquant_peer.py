"""Compiles OrbitQuant's native kernels, which takes nvcc and a few minutes, once.

OrbitQuant keeps its fastest GEMV for sm_89 and sm_120. One added condition lets a variable
open that gate, so a single build serves both peers.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from orbitquant.kernels import provision

_VARIABLE = "ORBITQUANT_OPEN_GATE"
_GATE = "(properties->major == 8 && properties->minor == 9)"


def provide() -> None:
    os.environ["ORBITQUANT_KERNELS_AUTOFETCH"] = "0"
    default = Path.home() / ".cache/enginekiln/orbitquant-peer"
    cache = Path(os.environ.setdefault("ORBITQUANT_KERNELS_CACHE", str(default)))
    if any(cache.rglob("*.so")):
        return
    with tempfile.TemporaryDirectory() as folder:
        sources = Path(shutil.copytree(str(provision._bundled_kernel_source_root()), f"{folder}/s"))
        kernel = sources / "orbitquant_packed_matmul_cuda/packed_matmul.cu"
        before, after = kernel.read_text().split(_GATE)
        kernel.write_text(f'{before}{_GATE} || std::getenv("{_VARIABLE}"){after}')
        with mock.patch.object(provision, "_bundled_kernel_source_root", return_value=sources):
            provision.build_native_kernel_package_jit()


@contextmanager
def gate_opened() -> Iterator[None]:
    with mock.patch.dict(os.environ, {_VARIABLE: "1"}):
        yield
