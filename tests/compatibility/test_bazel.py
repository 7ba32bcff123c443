"""The targets, rules and flags of the released commit, f822e0c."""

import re
from pathlib import Path

from references import flags, public_symbols
from support.runfiles import runfile

ARCHITECTURES = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"]
LANES = ["vllm", "vllm_0_22", "vllm_0_35", "sglang"]
CUDA_LIBRARY = "alwayslink copts defines deps gpu_code hdrs memory_gb runtime srcs"
SYMBOLS = {
    "defs.bzl": {
        "ARCHITECTURES": "",
        "cuda_library": CUDA_LIBRARY,
        "engine_wheels": "name **kwargs",
    },
    "repositories.bzl": {"engine_lane": "name", "enginekiln_dependencies": ""},
}


def test_the_targets():
    kinds = [f"{lane}_{kind}" for lane in LANES for kind in ("wheel", "wheelhouse", "pruned")]
    released = {
        f"{kind}_{arch}" for kind in [*kinds, "yue2_kernels_wheel"] for arch in ARCHITECTURES
    }
    released |= {"enginekiln", "patches", *(f"{lane}_overlay" for lane in LANES)}
    assert released - set(runfile("TARGETS").read_text().split()) == set()


def test_the_rules_take_what_they_took_and_need_no_more():
    today = public_symbols(Path())
    for file, symbols in SYMBOLS.items():
        for name, parameters in symbols.items():
            symbol = today[file][name]
            assert set(symbol.required) <= set(parameters.split()) <= set(symbol.parameters), name


def test_the_flags_and_configs():
    assert "`sm120`" in flags(Path())["cuda_arch"]
    assert "`False`" in flags(Path())["compile_extensions"]
    aliases = re.findall(r"--flag_alias=(\w+)=//rules:\1", Path(".bazelrc").read_text())
    assert {"cuda_arch", "compile_extensions"} <= set(aliases)
    configs = re.findall(r"^build:([\w-]+)", Path("rules/enginekiln.bazelrc").read_text(), re.M)
    assert {"remote", "cache", "cache-readonly"} <= set(configs)
