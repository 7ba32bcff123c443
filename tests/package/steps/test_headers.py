"""Upstream's fixes to torch's headers, which have no context lines."""

import zipfile

import pytest
from support import toy

from enginekiln.steps.native import headers

FIX = b"--- a/torch/text.h\n+++ b/torch/text.h\n@@ -2 +2 @@\n-leak();\n+release();\n"


@pytest.mark.parametrize(("line", "packed"), [("leak();", "release();"), ("mended();",) * 2])
def test_only_a_torch_with_the_fault_is_fixed(tmp_path, line, packed):
    files = {"torch/include/torch/text.h": f"// Text.\n{line}\n// End.\n", "torch/nn.py": ""}
    wheel = toy.write_wheel(tmp_path, files, "torch")
    (fix := tmp_path / "fix.patch").write_bytes(FIX)
    headers.pack(name=headers.TORCH, wheels=[wheel], fixes=[fix], out=tmp_path)
    with zipfile.ZipFile(tmp_path / headers.ARCHIVE) as archive:
        assert archive.namelist() == ["site/torch/include/torch/text.h"]
        assert archive.read(archive.namelist()[0]).decode().split("\n")[1] == packed
