"""Importing this installs the built kernel wheel."""

import copy
import dataclasses
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from support.runfiles import install, runfile

SCRATCH = Path(tempfile.mkdtemp(dir=os.environ.get("TEST_TMPDIR")))
SITE = install(*runfile("YUE2_WHEEL").glob("*.whl"), SCRATCH / "site")
# Some targets test the code of other GPUs, which takes the place of the wheel's own.
for _folder in ("acoustic", "decode"):
    if (_variable := f"{_folder.upper()}_LIBRARY") in os.environ:
        shutil.copyfile(runfile(_variable), *SITE.rglob(f"lib{_folder}.so"))
sys.path.insert(0, str(SITE))
os.environ["ORBITQUANT_KERNELS_AUTOFETCH"] = "0"
for _variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
    os.environ.setdefault(_variable, str(SCRATCH / _variable))

INV_SQRT_BLOCK = 2048**-0.5
RMS_EPS, ACT_EPS = 1e-6, 1e-10


def randn(*shape, device="cuda"):
    return torch.randn(*shape, device=device).bfloat16()


def awkward_rows(rows, width, device="cuda"):
    """Make random rows as a strided view. The second is zero, and the third has large outliers."""
    x = randn(rows, width + 64, device=device)[:, 8 : width + 8]
    x[1:2] = 0
    x[2:3, ::511] *= 3000
    return x


@functools.cache
def orbitquant_layer(features, width, device="cuda"):
    from orbitquant.config import OrbitQuantConfig
    from orbitquant.layers import OrbitQuantLinear

    dense = torch.nn.Linear(width, features, bias=False, dtype=torch.bfloat16)
    config = OrbitQuantConfig(runtime_mode="dequant_bf16", activation_kernel_backend="cpu")
    return OrbitQuantLinear.from_linear(dense, config=config, module_name="x").to(device)


def operands(layer):
    """Return a kernel's quantizer and weight arguments, read from OrbitQuant's own constants."""
    device = layer.row_norms.device
    layer._ensure_derived_constants(device)
    constants = layer._activation_kernel_constant_tensors(device)
    ac, asc, wc, wsc = layer._int8_surrogate_constants(device)
    rotation = tuple(constants[key] for key in ("permutation", "signs", "boundaries"))
    return rotation, (layer.packed_weight_indices, layer.row_norms, ac, wc, asc, wsc)


def relative_error(found, expected):
    found, expected = (torch.as_tensor(x).double() for x in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


@functools.cache
def _unloaded_pipeline(device, layers, vae_channels, sizes):
    import yue2_model

    folder = Path(tempfile.mkdtemp(dir=SCRATCH))
    model = yue2_model.random_model(device, num_hidden_layers=layers, **dict(sizes))
    yue2_model.write_files(folder, model, yue2_model.random_vae(channels=vae_channels))
    return yue2_model.pipeline(folder, device=device)


def pipeline(device="cuda", layers=2, vae_channels=8, **sizes):
    """Make a new pipeline of public YuE2, on random weights, with a solver of two steps."""
    pipe = copy.copy(_unloaded_pipeline(device, layers, vae_channels, tuple(sizes.items())))
    pipe.load_timing = {}
    pipe.generation_config = dataclasses.replace(pipe.generation_config, ode_steps=2)
    return pipe
