"""The hook that notes a launch's JIT modules, on packages that are laid out like the real ones."""

import json
import shutil
import subprocess
import sys

from enginekiln.engines import embedded

LOADER = """
import types
envs = types.SimpleNamespace(SGLANG_JIT_FORCE_RECOMPILE=types.SimpleNamespace(get=bool))
def _find_prebuilt(*, spec, scope): pass
def load_jit(*args, **options): return _find_prebuilt.__name__
"""
CORE = """
class JitSpec:
    def __init__(self, name): self.name = name
    def load(self): pass
def gen_jit_spec(name): return JitSpec(name)
"""
GENERATORS = """
from .core import gen_jit_spec
def gen_inner(size, extra=None): return gen_jit_spec(f"attention_{size}")
def gen_outer(size, *, kind): return gen_inner(size)
"""


def calls_of(folder, files, code):
    for name, text in files.items():
        (folder / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "site" / name).write_text(text)
    shutil.copyfile(embedded.path("launch_recorder"), folder / "sitecustomize.py")
    variables = {"PYTHONPATH": f"{folder}:{folder / 'site'}"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)
    return [json.loads(line)["call"] for line in (folder / "calls.jsonl").read_text().splitlines()]


def test_sglangs_kernels_are_noted_while_the_prebuilt_ones_are_offered(tmp_path):
    files = {
        "sglang/__init__.py": "import sglang_prebuilt; sglang_prebuilt.install()",
        "sglang/kernels/jit/utils/compile/loader.py": LOADER,
        "sglang_prebuilt/__init__.py": embedded.path("sglang_lookup").read_text(),
    }
    code = """
import sglang
from sglang.kernels.jit.utils.compile.loader import load_jit
found = load_jit("quant", cuda_files=[sglang.__path__[0] + "/a.cuh"], cuda_wrappers=[("a", "b")])
assert found == "find_ours_first"
"""
    assert calls_of(tmp_path, files, code) == [
        "sglang.kernels.jit.utils.compile.loader.load_jit('quant', "
        "cuda_files=['{site}/sglang/a.cuh'], cuda_wrappers=[('a', 'b')])"
    ]


def test_only_the_flashinfer_modules_that_are_loaded_are_noted(tmp_path):
    files = {
        "flashinfer/__init__.py": "",
        "flashinfer/jit/core.py": CORE,
        "flashinfer/jit/attention.py": GENERATORS,
    }
    code = """
from flashinfer.jit.attention import gen_inner, gen_outer
gen_outer(64, kind="unused")
gen_outer(128, kind=("fa3",)).load()
gen_inner(256, object()).load()
"""
    outer = "flashinfer.jit.attention.gen_outer(128, kind=('fa3',))"
    assert calls_of(tmp_path, files, code) == [outer, None]
