"""Has the FlashInfer in a folder load some modules, with no GPU. Prints the files that it took."""

import ctypes
import json
import sys
import types
from pathlib import Path

import torch

site, driver, *calls = sys.argv[1:]
ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
# Its loader is in `flashinfer.jit`. The rest of the package needs more of the runtime.
flashinfer = sys.modules["flashinfer"] = types.ModuleType("flashinfer")
flashinfer.__path__ = [f"{site}/flashinfer"]
for name in ("attention.modules", "gemm.core", "xqa"):
    __import__(f"flashinfer.jit.{name}")
for call in calls:
    eval(call, {"flashinfer": flashinfer, "torch": torch}).build_and_load()
mapped = {Path(row.split()[-1]) for row in Path("/proc/self/maps").read_text().splitlines()}
print(json.dumps(sorted(path.name for path in mapped if "aot" in path.parts)))
