"""Bazel and the command line agree on lanes whose sources come from git."""

import shutil

from support import fatbins, toy
from support.flash_attention import FlashAttention
from support.forge import Repository
from support.fork import Fork
from support.sglang_kernel import SglangKernel
from support.toy_extension import FILES, Upstream
from support.toy_patches import SCALE, TRIPLED

from enginekiln.base.folders import cache_folder


def test_bazel_builds_a_forks_lane_for_several_gpus_as_the_cli_does(clone, project, server):
    checkout, fork = clone(), Fork(project)
    toy.write_wheel(project.index, {"torch/__init__.py": ""}, "torch", "2", ["triton==3.0"])
    for version in ("3.0", "3.1"):
        toy.write_wheel(project.index, {"triton/__init__.py": "X = 1\n"}, "triton", version)
    commit = fork.commit({"vllm/forked.py": "X = 1\n"})
    plugin = toy.write_wheel(checkout.root / "examples", {"plugin.py": ""}, "plugin", "1.0")
    project.root, server.is_private = checkout.root, False
    source = (f"{fork.publish(server)}@{commit}", "--binaries", "vllm==9.0")
    project.run("pin", "toy", *source, "--with", plugin, "--with", "triton==3.1")
    for spec, path in (("toy", "vllm/forked.py"), ("toy/triton", "triton/__init__.py")):
        (checkout.root / "fix.diff").write_text(toy.diff(path, "X = 1\n", "X = 2\n"))
        project.run("import", spec, "fix.diff")
    project.run("bundle", "toy", "--arch", "sm89,sm120", "-o", "out")
    assert len(list(checkout.root.glob("out/*+*sm89.sm120*.whl"))) == 3
    # Bazel has another cache, so it fetches each origin itself.
    build = ("tools/bazel", "build", "--archs=sm120,sm89", "//:toy_bundle_several")
    checkout.run(*build, PIP_FIND_LINKS=project.index)
    checkout.run("diff", "--recursive", "bazel-bin/toy_bundle_several", "out")
    (checkout.root / "patches/toy/series").unlink()
    shutil.copytree(checkout.root / "patches/toy/triton", checkout.root / "patches/toy/more")
    (checkout.root / "patches/toy/more/series").unlink()
    assert "more/fix.patch would be left out" in checkout.run(*build, expect=1).stderr


def test_bazel_compiles_a_forks_changes_and_flash_attention_as_the_cli_does(
    clone, project, tmp_path
):
    checkout, upstream = clone(), Upstream(tmp_path / "upstream")
    upstream.publish(project)
    fork = Repository(project, "someone/vllm")
    fork.commit(toy.PACKAGE | toy.SDIST_ONLY | FILES)
    commit = fork.edit(*TRIPLED[SCALE], name=SCALE)
    attention = FlashAttention(project, upstream.link(upstream.objects))
    attention.publish("9.1")
    project.root = checkout.root
    project.environment["ENGINEKILN_CACHE"] = str(cache_folder())  # It has the compilers.
    project.run("pin", "forked", f"git+{fork.folder.as_uri()}@{commit}", "--binaries", "vllm==9.0")
    project.run("pin", "attention", "vllm==9.1")
    (checkout.root / "fix.diff").write_text(attention.diff)
    project.run("import", "attention", "fix.diff")
    for lane in ("forked", "attention"):
        wheel = project.wheel(lane)
        assert checkout.build(f"//:{lane}_wheel_sm120").read_bytes() == wheel.read_bytes()
        assert [item["way"] for item in toy.manifest(wheel)["rebuilt"]] == ["joined"]


def test_bazel_compiles_sglang_kernel_as_the_cli_does(clone, project, tmp_path):
    checkout, kernels = clone(), SglangKernel(project, Upstream(tmp_path / "upstream"))
    kernels.publish("1.0", "0.4")
    project.root = checkout.root
    project.environment["ENGINEKILN_CACHE"] = str(cache_folder())  # It has the compilers.
    project.run("pin", "toy", "sglang==1.0")
    (checkout.root / "fix.diff").write_text(kernels.diff({"csrc/scale.cu": ("2 *", "3 *")}))
    project.run("import", "toy/sglang-kernel", "fix.diff")
    project.run("bundle", "toy", "--arch=sm90", "-oout")
    checkout.run("diff", "--recursive", checkout.build("//:toy_bundle_sm90"), "out")
    (wheel,) = checkout.root.glob("out/sglang_kernel-*.whl")
    assert [item["way"] for item in toy.manifest(wheel)["rebuilt"]] == ["whole", "whole"]


def test_bazel_builds_for_an_architecture_on_request(clone, project):
    checkout, code = clone(), fatbins.library(["sm_75", "sm_80"])
    toy.write_wheel(project.index, toy.PACKAGE | {"vllm/_C.abi3.so": code})
    project.root = checkout.root
    project.environment["ENGINEKILN_CACHE"] = str(cache_folder())
    project.run("pin", "toy", "vllm==9.0")
    (checkout.root / "user.bazelrc").write_text("common --repo_env=EXTRA_ARCHS=7.5,sm103\n")
    wheel = project.wheel("toy", arch="sm75")
    assert checkout.build("//:toy_wheel_sm75").read_bytes() == wheel.read_bytes()
    refused = checkout.run("tools/bazel", "build", "//:toy_wheel_sm103", expect=1)
    assert "has no GPU code for sm103" in refused.stderr
