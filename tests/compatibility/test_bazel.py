"""The Bazel targets, rules and flags that the docs of commit 46859d1 show still exist."""

import re
from itertools import product
from pathlib import Path

from references import flags, public_symbols
from support.runfiles import runfile

ARCHITECTURES = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120", "sm121"]
LANES = ["vllm", "vllm_0_22", "vllm_0_35", "sglang"]


def test_the_documented_targets_exist():
    kinds = ["wheel", "wheelhouse", "bundle", "image"]
    documented = {
        f"{lane}_{kind}_{arch}{cpu}"
        for lane, kind, arch, cpu in product(LANES, kinds, ARCHITECTURES, ["", "_aarch64"])
    }
    documented |= {f"{lane}_{kind}_several" for lane in LANES for kind in ("wheel", "bundle")}
    documented |= {f"yue2_kernels_wheel_{arch}" for arch in [*ARCHITECTURES, "sm121_aarch64"]}
    assert documented - set(runfile("TARGETS").read_text().split()) == set()


def test_each_rule_takes_its_documented_arguments_and_requires_no_more(interface):
    today = public_symbols(Path())
    for file, symbols in interface["symbols"].items():
        for name, old in symbols.items():
            assert set(old["parameters"]) <= set(today[file][name].parameters), name
            assert set(today[file][name].required) <= set(old["required"]), name


def test_each_flag_keeps_its_default_and_its_short_name(interface):
    aliases = re.findall(r"--flag_alias=(\w+)=//rules:\1", Path(".bazelrc").read_text())
    for name, default in interface["flags"].items():
        assert flags(Path())[name].partition("Default: ")[2] == default, name
        assert name in aliases


def test_the_documented_configs_exist():
    configs = re.findall(r"^build:([\w-]+)", Path("rules/enginekiln.bazelrc").read_text(), re.M)
    assert {"remote", "cache", "cache-readonly"} <= set(configs)
