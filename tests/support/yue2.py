"""Importing this installs the built kernel wheel."""

import functools
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from support.runfiles import install, runfile

SCRATCH = Path(tempfile.mkdtemp(dir=os.environ.get("TEST_TMPDIR")))
SITE = install(runfile("YUE2_WHEEL"), SCRATCH / "site")
sys.path.insert(0, str(SITE))
os.environ["ORBITQUANT_KERNELS_AUTOFETCH"] = "0"
for _variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
    os.environ.setdefault(_variable, str(SCRATCH / _variable))

INV_SQRT_BLOCK = 2048**-0.5
RMS_EPS, ACT_EPS = 1e-6, 1e-10


def randn(*shape, device="cuda"):
    return torch.randn(*shape, device=device).bfloat16()


def awkward_rows(rows, width, device="cuda"):
    """Random rows as a strided view. The second is zero, and the third has large outliers."""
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
    """An entry's quantizer and weight arguments, read from OrbitQuant's own constants."""
    device = layer.row_norms.device
    layer._ensure_derived_constants(device)
    constants = layer._activation_kernel_constant_tensors(device)
    ac, asc, wc, wsc = layer._int8_surrogate_constants(device)
    rotation = tuple(constants[key] for key in ("permutation", "signs", "boundaries"))
    return rotation, (layer.packed_weight_indices, layer.row_norms, ac, wc, asc, wsc)


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


class Cache:
    """A growing KV cache for the eager model."""

    def __init__(self):
        self.layers = {}

    def get_seq_length(self):
        return self.layers[0][0].shape[2] if self.layers else 0

    def update(self, key, value, layer, _extra):
        if layer in self.layers:
            key, value = (
                torch.cat(p, 2) for p in zip(self.layers[layer], (key, value), strict=True)
            )
        self.layers[layer] = key, value
        return key, value


class Pipeline:
    """What the runtime touches of public YuE2's pipeline."""

    def __init__(self, load, device):
        self.load, self.device, self.stages = load, torch.device(device), []
        self.backend, self.quantization, self.vae_core_frames = "torch", "none", 1024
        self._model = self._vae = None

    @contextmanager
    def _status(self, label, **_):
        stage = SimpleNamespace(label=label, ticks=[], finish=lambda status: None)
        stage.advance = functools.partial(stage.ticks.append, 1)
        self.stages.append(stage)
        yield stage

    def _load_model(self):
        self._model = self._model or self.load()
        return self._model.to(self.device)

    def _generate(self, *_, **__):
        raise AssertionError("the public decoder rejects quantized layers")

    def decode(self, latents):
        if self._model is not None:
            self._model.to("cpu")
        if self._vae is None:
            self._vae = torch.nn.ModuleDict({"decoder": torch.nn.Tanh()})
        return self._vae.decoder(latents)
