"""Native changes that are no patch to a release: a fork's, and patches to other bases' sources."""

import json
import shutil
import sys
import tarfile

import pytest
from support import images, toy
from support.flash_attention import FlashAttention
from support.forge import Repository
from support.toy_extension import FILES, LIBRARY, STOCK, patch
from support.toy_patches import CMAKE, EVERY_CALLER, SCALE, TRIPLED

BINARIES = ("--binaries", "vllm==9.0")
FLASH_MLA, RUST = "cmake/external_projects/flashmla.cmake", "rust/main.rs"


@pytest.fixture
def build(project, run):
    def wheel(*spec):
        shutil.rmtree(project.root / "out", ignore_errors=True)
        run("build", *spec, "--arch=sm90", "-oout")
        return next(project.root.glob("out/*.whl"))

    return wheel


@pytest.fixture
def binaries(upstream):
    return {LIBRARY: upstream.link(upstream.objects)}


@pytest.fixture
def fork(release, upstream, binaries):
    more = {FLASH_MLA: "# 1\n", RUST: "// 1\n", "csrc/hip_only.cu": "// 1\n"}
    # An include that a macro names could be of any file.
    more["csrc/offset.cpp"] = FILES["csrc/offset.cpp"].replace(
        "include FACTOR", 'include "factor.h"'
    )
    upstream.publish(release, files=more)
    toy.write_wheel(release.index, toy.PACKAGE | binaries | {"vllm/vllm-rs": "old"})
    repository = Repository(release, "someone/vllm")
    repository.commit(toy.PACKAGE | toy.SDIST_ONLY | FILES | more)
    return repository


def test_a_forks_changes_are_joined_with_its_patches(release, upstream, fork, build):
    fork.edit(*TRIPLED[SCALE], name=SCALE)
    fork.commit({"csrc/hip_only.cu": "// 2\n", "csrc/unused.h": ""})
    wheel = build(fork.folder, *BINARIES)
    assert upstream.results(wheel) == STOCK | EVERY_CALLER
    (rebuilt,) = toy.manifest(wheel)["rebuilt"]
    assert (rebuilt["way"], rebuilt["sources"]) == ("joined", [SCALE])
    assert "vllm/vllm-rs" in toy.members(wheel)
    forked = {SCALE: (fork.folder / SCALE).read_text()}
    release.write_series(undo=patch({SCALE: TRIPLED[SCALE][::-1]}, forked))
    wheel = build(fork.folder, *BINARIES, "--patches=patches")
    assert upstream.results(wheel)["scale"] == STOCK["scale"]
    assert "rebuilt" not in toy.manifest(wheel)


def test_a_fork_loses_the_rust_programs_only_on_request(release, fork, run, build):
    run("pin", "toy", fork.folder, *BINARIES)
    fork.commit({RUST: "// 2\n"})
    release.write_series(fix=toy.engine_diff("return 5", "return 55"))
    for command in ("check --patches=patches", "build --arch=sm90", "pin new", "upgrade toy"):
        assert "`--remove vllm-rs`" in run(*command.split(), fork.folder, *BINARIES, expect=1)
    assert "vllm/vllm-rs" in toy.members(build("toy"))
    run("pin", "new", fork.folder, *BINARIES, "--remove=vllm-rs")
    run("pin", "toy", "toy", "--remove=vllm-rs")
    run("upgrade", "toy", fork.folder, *BINARIES)
    for lane in ("new", "toy"):
        run("check", lane)
        assert "vllm/vllm-rs" not in toy.members(build(lane))
    run("bundle", "toy", "--arch=sm90", "-obundle")
    assert "`--remove vllm-rs`" in run("pin", "toy", "toy", "--reset=vllm-rs", expect=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({FLASH_MLA: "# 2\n"}, "goes into flashmla. That cannot be compiled"),
        ({CMAKE: FILES[CMAKE] + f"Python_add_library(_new MODULE {SCALE})\n"}, "extension _new"),
        ({CMAKE: "if(\n"}, "Correct the source tree"),
    ],
)
def test_a_fork_whose_changes_would_be_lost_gets_no_lane(release, fork, run, changes, cause):
    fork.commit(changes)
    assert cause in run("pin", "toy", fork.folder, *BINARIES, expect=1)
    assert not list(release.root.glob("third_party/lanes/*"))


def test_an_unused_file_may_belong_to_a_library_that_cmake_does_not_describe(
    release, fork, binaries, run
):
    toy.write_wheel(release.index, toy.PACKAGE | binaries | {"vllm/_other.so": ""})
    fork.commit({"csrc/hip_only.cu": "// 2\n"})
    assert "may go into vllm/_other.so" in run("extensions", fork.folder, *BINARIES, expect=1)


def test_a_nightly_takes_a_cuda_pull_request(release, upstream, forge, binaries, run, build):
    commit = forge.upstream.commit(FILES)
    run("pin", "toy", f"vllm=={forge.nightly(binaries)}", "--index", forge.index)
    assert release.lock()["sdist"] is None
    url = forge.pull_request(1, *TRIPLED[SCALE], name=SCALE)
    forge.upstream.commit({SCALE: "after the nightly\n"})
    run("import", "toy", url)
    assert release.lock()["sdist"]["file"] == f"{commit}.zip"
    assert upstream.results(build("toy")) == STOCK | EVERY_CALLER


def test_a_lane_pins_the_sources_that_its_patches_need(release, forge, binaries, run):
    forge.upstream.commit(FILES)
    run("pin", "toy", f"vllm=={forge.nightly(binaries)}", "--index", forge.index)
    run("pin", "edited", "toy")
    run("edit", "edited")
    run("edit", "edited", "--sources")
    assert (release.root / "worktrees/edited" / SCALE).read_text() == FILES[SCALE]
    (folder := release.patches / "toy").mkdir()
    (folder / "mine.patch").write_text(patch(TRIPLED))
    assert "Run `enginekiln pin LANE LANE`" in run("check", "toy", expect=1)
    run("pin", "toy", "toy")
    assert "1 source is compiled" in run("check", "toy")


@pytest.mark.parametrize(
    ("version", "commit", "cause"),
    [
        ("9.1.dev1+g1234567.d20260101", "", "built with uncommitted changes"),
        ("9.1.dev1+g1234567.precompiled", "", "binaries from another commit"),
        ("9.0", "commit_id = 'g1234567'\n", "has no commit 1234567"),
        ("9.0+mine", "", "names no commit"),
    ],
)
def test_a_wheel_of_unknown_sources_takes_no_cuda_patch(
    release, forge, run, version, commit, cause
):
    wheel = toy.write_wheel(
        release.root, toy.PACKAGE | {"vllm/_version.py": commit}, version=version
    )
    release.write_series(mine=patch(TRIPLED))
    assert cause in run("check", wheel, "--patches=patches", expect=1)


def test_the_engine_in_an_image_takes_a_cuda_patch(release, upstream, run):
    (wheel,) = release.index.glob("vllm-*.whl")
    images.write_layout(release.root / "base", images.system(), images.as_installed(wheel))
    release.write_series(mine=patch(TRIPLED))
    run("image", "oci:base", "--patches=patches", "--arch=sm90", "-opatched")

    def blob(entry):
        return release.root / "patched/blobs/sha256" / entry["digest"].removeprefix("sha256:")

    (image,) = json.loads((release.root / "patched/index.json").read_text())["manifests"]
    with tarfile.open(blob(json.loads(blob(image).read_text())["layers"][-1])) as layer:
        libraries = {
            name.removeprefix(f"{images.SITE}/"): layer.extractfile(name).read()
            for name in layer.getnames()
            if name.endswith(".so")
        }
    assert upstream.results(toy.write_wheel(release.root, libraries)) == STOCK | EVERY_CALLER


def test_a_diff_from_flash_attentions_repository_is_compiled_at_the_engines_commit(
    release, upstream, binaries, run, build
):
    attention = FlashAttention(release, binaries[LIBRARY])
    commit = attention.publish("9.0")
    attention.commit({"hopper/scale.cpp": "// Later.\n" + attention.files["hopper/scale.cpp"]})
    (release.root / "fix.diff").write_text(attention.diff)
    run("pin", "toy", "vllm==9.0")
    run("import", "toy", "fix.diff")
    pins = [pin["file"] for pin in release.lock()["externals"]]
    assert pins == [f"{commit}.zip", f"{attention.cutlass}.zip"]
    wheel = build("toy")
    for name in ("libtorch.so", "libcuda.so.1"):  # A source with CUTLASS is linked with these.
        (release.root / name).write_bytes(upstream.link(["-xc", "/dev/null", "-xnone"]))
    python = ("env", f"LD_LIBRARY_PATH={release.root}", sys.executable)
    assert upstream.results(wheel, python, "vllm/vllm_flash_attn") == STOCK | EVERY_CALLER
    (rebuilt,) = toy.manifest(wheel)["rebuilt"]
    assert (rebuilt["way"], rebuilt["sources"]) == ("joined", ["flash-attention/hopper/scale.cpp"])

    moved = attention.publish("9.1")
    run("upgrade", "toy", "9.1")
    assert release.lock()["externals"][0]["file"] == f"{moved}.zip"
    assert "1 source is compiled" in run("check", "toy")
