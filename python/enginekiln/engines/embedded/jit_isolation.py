"""Gives a patched package JIT caches of its own, so that it never loads unpatched kernels.

Each cache moves into a subfolder that is named after the patches which can change what it holds.
So an edit of a patch outdates those caches, and no others.

Built wheels carry a copy of this file, so it imports nothing from enginekiln.
"""

import fcntl
import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_SITE = Path(__file__).parent.parent
_STOCK = "stock"
_MARK = "enginekiln-patched"
_ROOT_VARIABLES = {"vllm": "VLLM_CACHE_ROOT", "sglang": "SGLANG_CACHE_DIR"}
_FLASHINFER_BASE = "FLASHINFER_WORKSPACE_BASE"
_FLASHINFER_OURS = (".cache", "flashinfer-patched")
# Enough to go back and forth between some builds, as `enginekiln test` and `bisect` do.
_KEPT_PATCH_SETS = 5
_PATCH_KEY = re.compile(r"p[0-9a-f]{10}(-p[0-9a-f]{10})*")
_DOWNLOADS_ITS_ATTENTION = re.compile(r"sm10\d")

Variables = MutableMapping[str, str]


class Cache(NamedTuple):
    """Where a cache is, and which patches it is for."""

    folder: Path
    key: str  # Empty if no patch bears on it.


class _Compiler(NamedTuple):
    """A compiler that keys its cache on a kernel's source, but not on all of its own files."""

    variable: str  # Names its cache.
    folders: tuple[str, ...]  # A patch in one of these outdates that cache.
    release_of: str = ""  # So does another release of this package.


_COMPILERS = {
    "triton": _Compiler("TRITON_CACHE_DIR", ("triton/",)),
    "deep_gemm": _Compiler("DG_JIT_CACHE_DIR", ("deep_gemm/", "vllm/third_party/deep_gemm/")),
    "tilelang": _Compiler("TILELANG_CACHE_DIR", ("tilelang/",)),
    "quack": _Compiler("QUACK_CACHE_DIR", ("quack/",)),
    # FlashInfer's copy of DeepGEMM.
    "tensorrt_llm": _Compiler("TRTLLM_DG_CACHE_DIR", ("flashinfer/data/",), "flashinfer-python"),
}


def _manifests(site: Path) -> list[dict[str, Any]]:
    """Read the manifest of each package that enginekiln built."""
    paths = sorted(site.glob("*+*.dist-info/enginekiln.json"))
    return [json.loads(path.read_bytes()) for path in paths]


def _key_of(manifests: list[dict[str, Any]], compiler: _Compiler) -> str:
    """Hash what outdates a compiler's cache, or return "" if there is nothing."""
    files = (file for manifest in manifests for file in manifest["changed_files"])
    folders = compiler.folders
    patched = [f for f in files if f["origin"] == "patched" and f["path"].startswith(folders)]
    found = [(file["path"], file["sha256"]) for file in patched]
    found += [m["upstream"][0]["sha256"] for m in manifests if m["name"] == compiler.release_of]
    return "p" + hashlib.sha256(repr(found).encode()).hexdigest()[:10] if found else ""


def _unmoved(folder: str) -> str:
    """Return where a cache was before a parent process moved it."""
    return os.path.expanduser(folder).partition(f"/{_MARK}/")[0]


def _move(variables: Variables, name: str, usual: str, key: str) -> Cache:
    """Point a variable at the subfolder for `key`, or at the cache itself if that is empty."""
    given = os.path.expanduser(variables.get(name) or usual)
    below = given.partition(f"/{_MARK}/")[2].partition("/")[2]
    folder = Path(_unmoved(given), *((_MARK, key) if key else ()), below)
    variables[name] = str(folder)
    return Cache(folder, key)


def _flashinfer_bases(variables: Variables, patch_set: str) -> tuple[Path, Path]:
    """Return the folder above FlashInfer's `.cache` without our patches, and with them."""
    base = Path(variables.get(_FLASHINFER_BASE) or os.path.expanduser("~"))
    if base.parts[-3:-1] == _FLASHINFER_OURS:  # A parent process has been here.
        base = base.parents[2]
    return base, base.joinpath(*_FLASHINFER_OURS, patch_set) if patch_set else base


def place_caches(engine: str, patch_set: str, site: Path, variables: Variables) -> dict[str, Cache]:
    """Set the variable of each of an engine's caches, and return those caches by name."""
    # torch.compile traces the companions' code too, so their patches count.
    labels = r"(\w+)-\S*[+.](?:sm\d+|gfx\w+)\.(p[0-9a-f]{10})\b[\w.]*\.dist-info"
    patch_sets = dict(re.findall(labels, " ".join(os.listdir(site))))
    key = "-".join(sorted({patch_set, *patch_sets.values()} - {_STOCK}))
    own, manifests = _ROOT_VARIABLES[engine], _manifests(site)
    home = (variables.get("XDG_CACHE_HOME") if engine == "vllm" else None) or "~/.cache"
    root = _unmoved(variables.get(own) or f"{home}/{engine}")
    caches = {
        "engine": _move(variables, own, root, key) if key or own in variables else None,
        "inductor": _move(variables, "TORCHINDUCTOR_CACHE_DIR", f"{root}/inductor", key),
    }
    for name, compiler in _COMPILERS.items():
        # SGLang sets DeepGEMM's variable from one of its own.
        is_sglangs = (engine, name) == ("sglang", "deep_gemm")
        variable = "SGLANG_DG_CACHE_DIR" if is_sglangs else compiler.variable
        caches[name] = _move(variables, variable, f"{root}/{name}", _key_of(manifests, compiler))
    if engine == "sglang":
        # These would follow SGLang's own cache, though no patch to SGLang can outdate them.
        variables.setdefault(_FLASHINFER_BASE, root)
        variables.setdefault("CUDA_CACHE_PATH", f"{root}/nv")
        variables.setdefault("SGLANG_QWEN4_PLE_FILE_DIR", f"{root}/ple")
    flashinfer = patch_sets.get("flashinfer_python", "")
    _, moved = _flashinfer_bases(variables, flashinfer)
    caches["flashinfer"] = Cache(moved / ".cache/flashinfer", flashinfer)
    return {name: cache or Cache(Path(root), "") for name, cache in caches.items()}


def variables_for_caches_in(folder: Path, engine: str) -> dict[str, str]:
    """Return the variables that put every cache of a launch below one folder."""
    names = [_ROOT_VARIABLES[engine], "TORCHINDUCTOR_CACHE_DIR", "SGLANG_DG_CACHE_DIR"]
    names += [_FLASHINFER_BASE, *(compiler.variable for compiler in _COMPILERS.values())]
    return {name: str(folder / name.lower()) for name in names}


def _hold_and_prune(folder: Path) -> None:
    """Mark a patch set's folder as in use, and remove its old siblings that are not."""
    with suppress(OSError):  # An engine that only reads its cache must still start.
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # Until this process ends.
        siblings = [each for each in folder.parent.iterdir() if _PATCH_KEY.fullmatch(each.name)]
        siblings.sort(key=lambda each: each.stat().st_mtime, reverse=True)
        for old in siblings[_KEPT_PATCH_SETS:] if is_new else ():
            descriptor = os.open(old, os.O_RDONLY)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(old)
            os.close(descriptor)


def _isolate(engine: str, patch_set: str) -> dict[str, Cache]:
    caches = place_caches(engine, patch_set, _SITE, os.environ)
    for cache in caches.values():
        if cache.folder.parent.name == _MARK:
            _hold_and_prune(cache.folder)
    return caches


def isolate_flashinfer(patch_set: str, changes_kernels: bool) -> None:
    """Move FlashInfer's caches to folders for these patches."""
    compiler = _COMPILERS["tensorrt_llm"]
    _move(os.environ, compiler.variable, "~/.tensorrt_llm", _key_of(_manifests(_SITE), compiler))
    if patch_set == _STOCK:
        return
    # Its cache is keyed on the version alone.
    base, moved = _flashinfer_bases(os.environ, patch_set)
    os.environ[_FLASHINFER_BASE] = str(moved)
    _hold_and_prune(moved)
    if importlib.util.find_spec("flashinfer_cubin") is None:
        # These are downloaded, not compiled, so they are still good.
        os.environ.setdefault("FLASHINFER_CUBIN_DIR", str(base / ".cache/flashinfer/cubins"))
    if changes_kernels:
        # Its prebuilt modules would win over the sources.
        sys.modules["flashinfer_jit_cache"] = None  # type: ignore[assignment]


def isolate_vllm(patch_set: str, archs: Iterable[str]) -> dict[str, Cache]:
    """Move vLLM's caches, and fill one with what was prebuilt. `archs` are this machine's GPUs."""
    caches = _isolate("vllm", patch_set)
    if importlib.util.find_spec("vllm_prebuilt"):
        importlib.import_module("vllm_prebuilt").install(caches["engine"].folder, _SITE)
    # With no answer from NVIDIA's server, vLLM turns off kernels that need nothing from there.
    if (archs := list(archs)) and not any(map(_DOWNLOADS_ITS_ATTENTION.fullmatch, archs)):
        os.environ.setdefault("VLLM_HAS_FLASHINFER_CUBIN", "1")
    return caches


def isolate_sglang(patch_set: str) -> dict[str, Cache]:
    """Move SGLang's caches, and offer it the prebuilt kernels."""
    caches = _isolate("sglang", patch_set)
    # Downloaded models have no variable of their own.
    if (folder := caches["engine"].folder).parent.name == _MARK:
        with suppress(OSError):
            (folder.parent.parent / "model_streamer").mkdir(exist_ok=True)
            (folder / "model_streamer").symlink_to("../../model_streamer")
    if importlib.util.find_spec("sglang_prebuilt"):
        importlib.import_module("sglang_prebuilt").install()
    return caches
