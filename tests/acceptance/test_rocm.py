"""ROCm libraries that clang compiles, one real ROCm wheel, and a ROCm lane under Bazel.

These need Debian's packages clang-19, clang-tools-19 and lld-19. No GPU code is run.
"""

import subprocess

import pytest
from support import rocm, toy

from enginekiln.base.derived import sha256_of
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.amd import bundles
from enginekiln.lanes.releases import named_file

# With the one declaration that clang needs, so that it needs no ROCm.
SOURCE = """struct dim3 { unsigned x, y, z; };
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
__attribute__((global)) void NAME(int *out) { *out = 1; }
"""
FLAGS = "-xhip -nogpuinc -nogpulib -no-hip-rt -nostdlib -mcode-object-version=6 -fPIC -shared -w"
REAL = Pin(
    "sglang-kernel-rdna3",
    "0.4.6.post1",
    "sglang_kernel_rdna3-0.4.6.post1-cp312-cp312-manylinux_2_34_x86_64.whl",
    "0a4338aee3f00b1eb522ca304a956c610a0fc436fa46f6c8e5bb03df1b5493ab",
)


def compiled(folder, targets, *flags):
    """A library of two sources, and so of two bundles."""
    for name in ("one", "two"):
        (folder / f"{name}.hip").write_text(SOURCE.replace("NAME", name))
    words = ["clang++-19", *FLAGS.split(), *flags, *(f"--offload-arch={each}" for each in targets)]
    subprocess.run([*words, "one.hip", "two.hip", "-o", "lib.so"], cwd=folder, check=True)
    return (folder / "lib.so").read_bytes()


def wheel_with(project, library):
    return toy.write_wheel(project.root, toy.PACKAGE | {"vllm/_C.abi3.so": library}, version="9.1")


def targets_in(library):
    return [sorted(map(str, bundle.images)) for bundle in bundles.bundles(library, "it")]


@pytest.mark.parametrize("flags", [[], ["--offload-compress"]], ids=["plain", "compressed"])
@pytest.mark.parametrize(
    ("targets", "passing"),
    [
        (["gfx1201"], ["gfx1201"]),
        (["gfx1151"], ["gfx1151"]),
        (["gfx1151", "gfx1201"], ["gfx1151", "gfx1201", "gfx1151,gfx1201"]),
        (["gfx11-generic", "gfx90a:sramecc+:xnack-"], ["gfx1151", "gfx90a"]),
        (["gfx12-generic"], ["gfx1200", "gfx1201"]),
    ],
)
def test_clangs_libraries_pass_only_for_their_targets(project, command, flags, targets, passing):
    library = compiled(project.root, targets, *flags)
    assert (b"CCOB" in library) == bool(flags)
    assert targets_in(library) == [targets] * 2
    base = wheel_with(project, library)
    project.write_series(fix=toy.engine_diff("return 5", "return 55"))
    for arch in ("gfx90a", "gfx1151", "gfx1200", "gfx1201", "gfx1151,gfx1201", "sm120"):
        words = "build", base, "--patches=patches", "--arch", arch, "-o", arch
        said = command(*words, expect=int(arch not in passing))
        built = [toy.members(each)["vllm/_C.abi3.so"] for each in project.root.glob(f"{arch}/*")]
        assert built == [library] * (arch in passing)
        assert built or "has no GPU code for" in said


@pytest.mark.parametrize("flags", [[], ["--offload-compress"]], ids=["plain", "compressed"])
def test_a_damaged_library_fails(project, command, flags):
    library = bytearray(compiled(project.root, ["gfx1201"], *flags))
    at = library.rindex(b"CCOB" if flags else b"__CLANG_OFFLOAD_BUNDLE__") + 24
    library[at : at + 4] = b"\xff" * 4
    said = command("build", wheel_with(project, library), "--arch=gfx1201", expect=1)
    assert "cannot read the GPU code of vllm/_C.abi3.so" in said


def test_the_real_wheel_is_read_as_clangs_bundler_reads_it(tmp_path):
    (library,) = (data for name, data in toy.members(named_file(REAL)).items() if ".so" in name)
    expected = []
    for rest in library.split(magic := b"__CLANG_OFFLOAD_BUNDLE__")[1:]:
        (tmp_path / "bundle").write_bytes(magic + rest)
        words = ["clang-offload-bundler-19", "--list", "--type=bc", "--input=bundle"]
        names = subprocess.check_output(words, cwd=tmp_path, text=True).split()
        expected.append([name.partition("--")[2] for name in names if "amdgcn" in name])
    assert targets_in(library) == expected == [["gfx1100"]] * 15


def test_the_real_wheel_builds_only_for_its_gpu(project):
    base = named_file(REAL)
    before, after = toy.members(base), toy.members(project.wheel(base, arch="gfx1100"))
    assert all(after[name] == data for name, data in before.items() if ".dist-info" not in name)
    assert "only for gfx1100" in project.run("build", base, "--arch=gfx1201", expect=1).stderr
    assert "is built for ROCm" in project.refusal(base)


def test_bazel_gives_the_command_lines_bytes(project, clone):
    checkout = clone()
    project.root = checkout.root
    (wheels := checkout.root / "wheels").mkdir()
    library = compiled(wheels, ["gfx1151", "gfx1201"], "--offload-compress")
    base, torch, *_ = rocm.publish(wheels, ["torch"], rocm.VLLM | {"vllm/_C.abi3.so": library})
    project.run("pin", "radeon", base, "--with", torch)
    project.patches = checkout.root / "patches/radeon"
    project.patches.mkdir()
    project.write_series(fix=toy.engine_diff("return 5", "return 55"))
    flag = "--repo_env=EXTRA_ARCHS=gfx1201"
    wheel = checkout.build("//:radeon_wheel_gfx1201", flag)
    assert sha256_of(wheel) == sha256_of(project.wheel("radeon", arch="gfx1201"))
    project.run("bundle", "radeon", "--arch=gfx1201", "-o", "bundle")
    lock = checkout.build("//:radeon_bundle_gfx1201", flag) / "requirements.txt"
    assert lock.read_text() == (checkout.root / "bundle/requirements.txt").read_text()
    refused = checkout.run("tools/bazel", "build", flag, "//:radeon_wheel_sm120", expect=1)
    assert "is built for ROCm" in refused.stderr
