"""A patched FlashInfer, with an old JIT cache and a prebuilt module in its way."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from support import toy
from support.runfiles import install, runfile

# Its own code says where a module would come from. The rest of the package needs a GPU's libraries.
ASK = """
import json, sys, types
from pathlib import Path
package = types.ModuleType("flashinfer")
package.__path__, package.__package__ = [sys.argv[1] + "/flashinfer"], "flashinfer"
sys.modules["flashinfer"] = package
for line in Path(package.__path__[0], "__init__.py").read_text().splitlines():
    if line.startswith("from . import _enginekiln"):
        exec(line, vars(package))
from flashinfer.jit.norm import gen_norm_module
spec = gen_norm_module()
print(json.dumps([spec.is_aot, str(spec.jit_library_path), [str(s) for s in spec.sources]]))
"""
KERNEL, PYTHON = "flashinfer/data/csrc/norm.cu", "flashinfer/version.py"


@pytest.fixture
def ask(tmp_path):
    project = toy.Project(tmp_path)
    upstream = runfile("FLASHINFER_WHEEL")
    prebuilt = tmp_path / "prebuilt/flashinfer_jit_cache"
    (prebuilt / "norm").mkdir(parents=True)
    (prebuilt / "norm/norm.so").touch()
    version = upstream.name.split("-")[1]
    (prebuilt / "__init__.py").write_text(
        f"__version__ = {version!r}\ndef get_jit_cache_dir(): return {str(prebuilt)!r}\n"
    )

    def run(path=None, line=""):
        wheel = upstream
        if path:
            text = zipfile.ZipFile(upstream).read(path).decode()
            project.write_series(
                fix=toy.diff(path.removeprefix("flashinfer/data/"), text, text + line)
            )
            wheel = project.build(upstream)
        site = install(wheel, tmp_path / wheel.name)
        variables = {"FLASHINFER_CUDA_ARCH_LIST": "9.0", "HOME": str(tmp_path)}
        variables["PYTHONPATH"] = f"{prebuilt.parent}:{os.environ['PYTHONPATH']}"
        answer = subprocess.check_output(
            [sys.executable, "-c", ASK, site], env=os.environ | variables
        )
        is_prebuilt, library, sources = json.loads(answer.splitlines()[-1])
        assert str(site.resolve() / KERNEL) in sources
        return is_prebuilt, library

    return run


def test_a_patched_kernel_is_never_masked(ask):
    answers = [ask(), ask(KERNEL, "// one\n"), ask(KERNEL, "// two\n"), ask(PYTHON, "# three\n")]
    assert [is_prebuilt for is_prebuilt, _ in answers] == [True, False, False, True]
    assert len({library for _, library in answers}) == 4
