"""Compile jobs and prebuilt modules, from the real FlashInfer."""

import os
import zipfile
from pathlib import Path

import pytest
from support import toy
from support.runfiles import runfile

from enginekiln.base.errors import InputError
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.target import Target
from enginekiln.patches.diff_reader import read_diff
from enginekiln.patches.series import Patch
from enginekiln.steps.compiler import compile_job, job_name
from enginekiln.steps.overlay import OVERLAY
from enginekiln.steps.prebuilt.describing import HEADERS, INDEX, describe_modules, read_index
from enginekiln.steps.series import apply_patches

BINDING = "flashinfer/data/csrc/flashinfer_quantization_binding.cu"


def jobs(out, names, path=None, line="", default=()):
    upstream, patches = runfile("FLASHINFER_WHEEL"), []
    if path:
        text = zipfile.ZipFile(upstream).read(path).decode()
        diff = read_diff(toy.diff(path, text, text + line).encode(), "fix")
        patches = [Patch("fix", "fix", diff)]
    tools = list(map(Path, os.environ["TOOLS"].split()))
    common = {"wheel": upstream, "target": Target().on(parse_arch("sm120")), "out": out}
    apply_patches(patches=patches, packages="{}", **common)
    every = [*names, *default]
    describe_modules(overlay=out / OVERLAY, tools=tools, names=every, required=names, **common)
    return {name: (out / f"{job_name(name)}.zip").read_bytes() for name in names}


def compile_quantization(folder):
    cuda, gcc = runfile("NVCC").parents[3], runfile("NVCC").parents[5] / "enginekiln_gcc"
    job = folder / f"{job_name('quantization')}.zip"
    compile_job(job=job, headers=[folder / HEADERS], cuda=cuda, gcc=gcc, out=folder)
    return job.with_suffix(".bin").read_bytes()


def test_a_patch_changes_only_the_jobs_that_read_its_file(tmp_path):
    names = ["sampling", "norm", "batch_decode_bf16_128"]
    stock = jobs(tmp_path / "stock", names)
    assert jobs(tmp_path / "python", names, "flashinfer/version.py", "# edit\n") == stock
    header = jobs(
        tmp_path / "header", names, "flashinfer/data/include/flashinfer/norm.cuh", "// edit\n"
    )
    assert [name for name in names if header[name] != stock[name]] == ["norm"]
    library = read_index(tmp_path / "stock" / INDEX)["batch_decode_bf16_128"].library
    assert library.startswith("flashinfer/data/aot/batch_decode_with_kv_cache_dtype_q_bf16_")


def test_a_module_is_compiled_from_the_patched_source(tmp_path):
    jobs(tmp_path, ["quantization"], BINDING, 'extern "C" const char mark[] = "from the patch";\n')
    library = compile_quantization(tmp_path)
    assert b"from the patch" in library
    assert b"/execroot/" not in library


def test_a_compile_error_shows_the_file(tmp_path):
    jobs(tmp_path, ["quantization"], BINDING, "#error broken\n")
    with pytest.raises(InputError, match=r"quantization_binding.cu.*broken"):
        compile_quantization(tmp_path)
    assert not list(tmp_path.glob("*.bin"))


@pytest.mark.parametrize("name", ["samplin", "../x; $(rm) '\"", "batch_decode_bf16_100"])
def test_an_unknown_module_is_refused_with_the_known_names(tmp_path, name):
    with pytest.raises(InputError, match=r"It has: .* norm .* sampling .*batch_"):
        jobs(tmp_path, [name])


def test_a_default_that_the_release_lacks_is_left_out(tmp_path, capsys):
    jobs(tmp_path, [], default=["newer"])
    assert read_index(tmp_path / INDEX)["newer"].library == ""
    assert "newer is not prebuilt" in capsys.readouterr().err
