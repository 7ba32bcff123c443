"""Asks a vLLM release what it knows of each model class, on its own runtime.

At a first start vLLM asks a new process, which imports torch and all of vLLM once more. It keeps
the answers as files, which this collects. It imports nothing from enginekiln, so that no other
edit to enginekiln repeats it.
"""

import ctypes
import hashlib
import importlib
import json
import logging
import os
import re
import runpy
import site
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

_MODELS = "vllm.model_executor.models."
# Beside a class and its bases, these decide the answer.
_ASKING = ("registry", "interfaces", "interfaces_base")
_IMPORTED = re.compile(r"(?!.*\.(a|h|hpp|cuh?|cubin|inl)$).*")


class _WithoutDriver(ctypes.CDLL):
    """Hides the GPU driver, so that a machine with a GPU gives the same answers as one without."""

    def __init__(self, name: str | None, *arguments: Any, **options: Any) -> None:  # noqa: ANN401
        if re.search(r"libnvidia-ml|libcuda\.so", str(name)):
            raise OSError(f"{name} is hidden")
        super().__init__(name, *arguments, **options)


def _answers(folder: Path) -> dict[str, object]:
    """Inspect every model class, and return vLLM's cache files with their sources' hashes."""
    registry = importlib.import_module(_MODELS + "registry")
    vars(registry)["_run_in_subprocess"] = lambda function: function()
    answers: dict[str, object] = {}
    for model in registry.ModelRegistry.models.values():
        # The others choose their class by the GPU's maker. Old releases keep no answers.
        if not model.module_name.startswith(_MODELS) or not hasattr(model, "_get_cache_dir"):
            continue
        # A few need packages that vLLM does not ask for.
        with suppress(ImportError):
            model.inspect_model_cls()
            modules = {base.__module__ for base in model.load_model_cls().__mro__}
            modules |= {model.module_name, *(_MODELS + name for name in _ASKING)}
            files = (Path(sys.modules[m].__file__ or "") for m in modules if m.startswith("vllm."))
            cached = model._get_cache_dir() / model._get_cache_filename()
            if cached.exists():
                answers[cached.name] = {
                    "text": cached.read_text(),
                    "sources": {
                        str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
                        for file in files
                    },
                }
    return answers


def main(unpacking: str, out: str, *wheels: str) -> None:
    """Unpack the wheels, and write the answers to `out`. `unpacking` is fetch/unpacking.py."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "site")
        ordered = map(Path, sorted(wheels, key=os.path.basename))
        runpy.run_path(unpacking)["unpack"](ordered, folder, _IMPORTED.fullmatch)
        os.environ.clear()
        os.environ |= {"HOME": scratch, "TMPDIR": scratch, "USER": "user", "PATH": "/nonexistent"}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        logging.disable()
        vars(ctypes)["CDLL"] = _WithoutDriver
        site.addsitedir(str(folder))
        Path(out).write_text(json.dumps(_answers(folder), sort_keys=True))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        cause = traceback.format_exception_only(error)[-1].strip()
        sys.exit(
            f"error: vLLM's models do not import on the lane's runtime: {cause}\n"
            "Build on a machine with glibc 2.34 or later and 8 GB of temporary space, or lock "
            "the lane anew with `enginekiln pin`."
        )
