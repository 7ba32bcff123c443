"""A workspace with a recipe for each kind of model, and the first starts of their bundles.

The models have the widths of real ones, but only a few layers, and are served with dummy weights.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from engine_server import user_variables

from enginekiln.base.folders import project_folder
from enginekiln.base.locking import exclusive
from enginekiln.base.processes import Command
from enginekiln.gpu.nvidia import devices
from enginekiln.lanes.recipe import Recipe
from enginekiln.serving.environment import Environment, pinned_tools
from enginekiln.serving.installing import bundle_contents, install
from enginekiln.serving.launch import RunningServer, launched

_SMALL = {"vocab_size": 49152, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}
# As Qwen3-8B, Qwen3-30B-A3B and Qwen3-Next-80B-A3B. The last has a quarter of the experts.
_DENSE = _SMALL | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_MOE = _DENSE | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_HYBRID = _MOE | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts_per_tok": 10,
    "full_attention_interval": 4,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_CONFIGS = {
    "dense": _DENSE,
    "dense_fp8": _DENSE | {"quantization_config": _FP8},
    "moe_fp8": _MOE | {"quantization_config": _FP8},
    "moe_awq": _MOE | {"quantization_config": _AWQ, "torch_dtype": "float16"},
    "hybrid": _HYBRID,
}
# With a fixed size of the KV cache, several servers can start on one GPU at once.
_SHARING = {
    "vllm": "--gpu-memory-utilization 0.05 --kv-cache-memory-bytes 1000000000 --max-num-seqs 64",
    "sglang": "--mem-fraction-static 0.8 --max-total-tokens 20000 --max-running-requests 64",
}
_DUMMY = "--load-format dummy"
# Each recipe's lane, model and own arguments. The model `real` is the one that the caller gives.
RECIPES = {
    "fp8": ("vllm", "dense_fp8", _DUMMY),
    "fp8_moe": ("vllm", "moe_fp8", _DUMMY),
    "fp8_kv": ("vllm", "dense", f"{_DUMMY} --kv-cache-dtype fp8 --attention-backend FLASHINFER"),
    "awq": ("vllm", "moe_awq", _DUMMY),
    "hybrid": ("vllm", "hybrid", _DUMMY),
    "real": ("vllm", "real", "--quantization fp8_per_tensor"),
    "sglang_fp8": ("sglang", "real", "--quantization fp8"),
}
KINDS = ("fp8", "fp8_moe", "fp8_kv", "awq", "hybrid")
# What takes minutes to compile is listed, so that a cache can supply it. `warm` finds the rest.
_MODULES = {
    "fp8": ["fp8"],
    "fp8_moe": ["fp8"],
    "fp8_kv": [
        "flashinfer.jit.attention.modules.gen_batch_prefill_module('fa3', torch.float8_e4m3fn, "
        "torch.float8_e4m3fn, torch.bfloat16, torch.int32, 128, 128, 0, False, False, False)"
    ],
}
# `install` keeps other processes from the shared packages, but not other threads.
INSTALLING = threading.Lock()


def _copy(source: Path, target: Path, *folders: str) -> None:
    # Hidden files are another process's half-written ones.
    hidden = shutil.ignore_patterns(".*")
    for name in folders:
        shutil.copytree(source / name, target / name, ignore=hidden, copy_function=shutil.copyfile)


class Workspace:
    """A user's repository, with the built-in lanes and the recipes above.

    Several processes may use one at a time, and each recipe is then warmed only once.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.arch = root, devices.candidate_gpus()[0].arch

    def create(self, model: Path) -> "Workspace":
        """Write it, unless it exists. The real model in `model` lends the others its tokenizer."""
        with exclusive(self.root):
            if not self.root.exists():
                self._write(model)
        return self

    def _write(self, model: Path) -> None:
        _copy(project_folder(), self.root, "third_party/lanes", "patches")
        shutil.copytree(model, self.root / "models/real", copy_function=shutil.copyfile)
        weights = shutil.ignore_patterns("*.safetensors")
        for name, config in _CONFIGS.items():
            folder = shutil.copytree(
                self.root / "models/real", self.root / "models" / name, ignore=weights
            )
            (folder / "config.json").write_text(json.dumps(config))
        (self.root / "recipes").mkdir()
        for name, (lane, model_name, own) in RECIPES.items():
            fields = {
                "lane": lane,
                "model": str(self.root / "models" / model_name),
                "args": f"{own} {_SHARING[lane]}".split(),
                "modules": _MODULES.get(name, []),
            }
            (self.root / f"recipes/{name}.yaml").write_text(json.dumps(fields))

    def with_patch(self, root: Path, diff: str, package: str = "") -> "Workspace":
        """Copy the warmed recipes to `root`, and add a patch to vLLM or to one of its packages."""
        _copy(self.root, root, "third_party/lanes", "patches", "recipes")
        (folder := root / "patches/vllm" / package).mkdir(exist_ok=True)
        (folder / "edit.patch").write_text(diff)
        with (folder / "series").open("a") as series:
            series.write("edit.patch\n")
        return Workspace(root)

    def run(self, *words: str | Path) -> None:
        """Run enginekiln in the workspace."""
        # `bazel run` sets it, and the command would then work there.
        variables = {**os.environ, "BUILD_WORKING_DIRECTORY": str(self.root)}
        subprocess.run([sys.executable, "-m", "enginekiln", *words], env=variables, check=True)

    def warm(self, name: str) -> None:
        """Warm a recipe, unless that has been done."""
        with exclusive(self.root / name):
            if not (self.root / f"recipes/{name}.lock").exists():
                self.run("warm", name)

    def install(self, name: str, folder: Path) -> Environment:
        """Warm a recipe, build its bundle, and make a folder an environment that holds it."""
        self.warm(name)
        environment = Environment(folder, pinned_tools(), is_shared=True)
        with tempfile.TemporaryDirectory() as bundle:
            self.run("bundle", name, "--arch", self.arch, "-o", bundle)
            with INSTALLING:
                install(bundle_contents(Path(bundle)), environment)
        return environment

    @contextmanager
    def serving(
        self,
        name: str,
        environment: Environment,
        home: Path,
        prefix: Command = (),
        variables: Mapping[str, str] = {},
    ) -> Iterator[RunningServer]:
        """Start a recipe's server as a user with this home folder would."""
        recipe, server = Recipe.read(self.root / f"recipes/{name}.yaml"), environment.engine.server
        assert server
        arguments = [
            *server.arguments_for(recipe.model, recipe.args),
            "--served-model-name",
            "model",
        ]
        # The engines put sockets there, and a test's own folder has too long a path for one.
        with tempfile.TemporaryDirectory(dir="/tmp") as short:
            given = environment.variables({**user_variables(home), "TMPDIR": short, **variables})
            with launched(environment, arguments, given, prefix) as running:
                yield running
