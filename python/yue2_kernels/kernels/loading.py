"""Imports the kernel folders by path, as Hugging Face's `kernels` does, without that library."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch

_FOLDERS = Path(__file__).parent


def kernel_dir(name: str) -> Path:
    """Return `kernels/<name>-sm<cc>` if the current GPU has one, and else `kernels/<name>`."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        if (specific := _FOLDERS / f"{name}-sm{major}{minor}").is_dir():
            return specific
    if not (_FOLDERS / name).is_dir():
        known = ", ".join(sorted(path.parent.name for path in _FOLDERS.glob("*/entries.py")))
        raise ValueError(f"there is no kernel folder {name!r}; choose one of: {known}")
    return _FOLDERS / name


@functools.cache
def _load(name: str) -> ModuleType:
    location = kernel_dir(name) / "__init__.py"
    spec = importlib.util.spec_from_file_location(f"yue2_kernels_{name}", location)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernel() -> ModuleType:
    """Load the `fast` folder: BF16 norms, RoPE and SwiGLU."""
    return _load("fast")


def rms_kernel() -> ModuleType:
    """Load the `rms` folder: a norm fused with the W4A4 quantizer."""
    return _load("rms")


def fused_kernel() -> ModuleType:
    """Load the `fused` folder: W4A4 and W8A8 quantizers and products."""
    return _load("fused")


def decode_kernel() -> ModuleType:
    """Load the `decode` folder: attention, the sampler and the token kernel."""
    return _load("decode")


def acoustic_kernel() -> ModuleType:
    """Load the `acoustic` folder: the kernels of the NAR stage and of the VAE."""
    return _load("acoustic")
