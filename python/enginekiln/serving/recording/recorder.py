"""Launches a recipe with empty caches, and turns what they then hold into a recording."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from enginekiln.base import host
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note, say
from enginekiln.engines import embedded, guard
from enginekiln.engines.embedded import jit_isolation, kernel_cache, launch_recorder
from enginekiln.engines.embedded.toolkit import chosen_toolkit, laid_out_as_usual, pips_toolkit
from enginekiln.engines.embedded.tuning_paths import RECORDING_PREFIX
from enginekiln.gpu.arch import ARCHITECTURES, backend_of, parse_archs
from enginekiln.gpu.backend import Backend, Gpu
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.recordings import Recording, gpu_label
from enginekiln.serving.environment import Environment
from enginekiln.serving.launch import launched
from enginekiln.serving.recording import contents, driver_compiles, workload

_DUMMY_WEIGHTS = ("--load-format", "dummy")
# The user's own would not be set where the recipe is served. Those that it needs are in the recipe.
_ENGINES_SETTINGS = re.compile(
    r"(VLLM|SGLANG|SGL|FLASHINFER|TRITON|TORCHINDUCTOR|PYTORCH|DG)_|(CC|CXX)$"
)
_LARGEST_DRIVER_CACHE = 1 << 32


def require_cuda(backend: Backend, recipe: Recipe) -> None:
    """Refuse a recipe for another vendor, whose compilers and caches the recorder does not know."""
    if backend is not backend_of(ARCHITECTURES):
        raise InputError(
            f"{recipe.name} is for {backend.platform}, and a kernel cache can be recorded only for "
            "CUDA. Serve the recipe without one, and its first launch compiles what it needs."
        )


def gpu_to_record(recipe: Recipe) -> Gpu:
    """Return this machine's kind of GPU, and refuse a recipe that cannot be recorded here."""
    if not recipe.model:
        raise InputError(f"{recipe.path} names no model to launch. Add `model: NAME` to it.")
    kinds = {gpu.name: gpu for gpu in backend_of(ARCHITECTURES).visible_gpus()}
    if not kinds:
        raise InputError("there is no GPU here. Warm the recipe on the kind of GPU that serves it.")
    if len(kinds) > 1:
        raise InputError(
            f"a kernel cache is for one kind of GPU, and this machine has: {', '.join(kinds)}. "
            "Choose with CUDA_VISIBLE_DEVICES, and set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return kinds.popitem()[1]


def _variables_of_parts(environment: Environment) -> dict[str, Mapping[str, str]]:
    """Return the variables that go with each part of the kernel cache."""
    assert environment.engine.cache_files
    found = {kernel_cache.LAUNCH: environment.engine.cache_files.variables}
    # DeepGEMM's key has the compiler's version, and another machine may have another toolkit.
    if toolkit := pips_toolkit([str(environment.site)]):
        nvcc = toolkit.relative_to(environment.site.absolute()) / "bin/nvcc"
        found["deep_gemm"] = {"DG_JIT_NVCC_COMPILER": f"{kernel_cache.SITE}/{nvcc}"}
    return found


def _launch_variables(environment: Environment, recipe: Recipe, scratch: Path) -> dict[str, str]:
    """Return the variables of a launch that starts with empty caches, and notes its modules."""
    inherited = {
        name: text for name, text in os.environ.items() if not _ENGINES_SETTINGS.match(name)
    }
    site = str(environment.site.absolute())
    for each in _variables_of_parts(environment).values():
        inherited |= {name: text.replace(kernel_cache.SITE, site) for name, text in each.items()}
    shutil.copyfile(embedded.path("launch_recorder"), scratch / "sitecustomize.py")
    variables = environment.variables(inherited | dict(recipe.env))
    # The engine would choose this toolkit itself, and name it by the variable that we must hide.
    toolkit = chosen_toolkit([site], variables)
    if toolkit and toolkit == pips_toolkit([site]):
        variables["CUDA_HOME"] = str(laid_out_as_usual(toolkit))
    kernel_cache.hide_toolkit(variables)
    return {
        **variables,
        **jit_isolation.variables_for_caches_in(scratch / "caches", environment.engine.name),
        "CUDA_CACHE_PATH": str(scratch / "driver"),
        "CUDA_CACHE_MAXSIZE": str(_LARGEST_DRIVER_CACHE),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(scratch), recipe.env.get("PYTHONPATH")))),
        kernel_cache.SKIP_VARIABLE: "1",
        "DO_NOT_TRACK": "1",
    }


def record(
    environment: Environment,
    recipe: Recipe,
    has_dummy_weights: bool,
    ptx_tools: Callable[[], Path],
    out: Path,
) -> Recording:
    """Launch the recipe in an environment that holds its build, and write a kernel cache in `out`.

    `ptx_tools` gives the folder of that toolchain. A launch that fails writes nothing.
    """
    gpu, engine, site = gpu_to_record(recipe), environment.engine, environment.site.absolute()
    assert engine.server
    extra = _DUMMY_WEIGHTS if has_dummy_weights else ()
    arguments = engine.server.arguments_for(recipe.model, [*recipe.args, *extra])
    with tempfile.TemporaryDirectory(prefix=RECORDING_PREFIX) as folder:
        variables = _launch_variables(environment, recipe, scratch := Path(folder).resolve())
        say(f"Launching {recipe.name} on the {gpu.name}, which compiles its kernels")
        with launched(environment, arguments, variables) as server:
            say(f"It started in {server.seconds:.0f} s. Sending requests of many shapes")
            workload.send(server)
            server.stop()
        log = scratch / launch_recorder.LOG
        calls = [json.loads(line) for line in log.read_bytes().splitlines()] if log.exists() else []
        caches = guard.installed_caches(engine, site, variables)
        files = contents.collect(engine, caches)
        ptx = driver_compiles.identify(scratch / "driver", site, parse_archs(gpu.arch), ptx_tools)
    parts = _variables_of_parts(environment)
    index = {
        "recipe": recipe.name,
        "gpu": gpu.name,
        "packages": kernel_cache.installed_packages(site),
        "python": kernel_cache.python_digest(site / engine.package),
        kernel_cache.LAUNCH: kernel_cache.Launch.of(arguments, variables),
        "cute": contents.relocatable_sources(calls, site),
    }
    contents.require_no_secret(files, variables)
    data = contents.pack(files, index, caches, parts)
    digest = hashlib.sha256(data).hexdigest()
    (out / (file := f"{recipe.name}.{gpu_label(gpu.name)}.{digest[:8]}.kernels")).write_bytes(data)
    modules = {each["name"]: each["call"] for each in calls if "call" in each}
    for name in (name for name, call in modules.items() if not call):
        note(f"the arguments of the module {name} cannot be recorded, so a first start compiles it")
    recorded = tuple(sorted({each["call"] for each in calls if each.get("call")}))
    return Recording(gpu.name, gpu.arch, host.cpu(), recorded, ptx, file, digest)
