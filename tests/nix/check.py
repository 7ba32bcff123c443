"""`nix flake check`: the packaged command patches a small wheel."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

WHEEL, INFO = "vllm-9.0-py3-none-any.whl", "vllm-9.0.dist-info"

with zipfile.ZipFile(WHEEL, "w") as upstream:
    upstream.writestr("vllm/__init__.py", "")
    upstream.writestr("vllm/engine.py", "STEP = 1\n")
    upstream.writestr(f"{INFO}/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 9.0\n")
    upstream.writestr(f"{INFO}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    upstream.writestr(f"{INFO}/RECORD", "")
Path("patches").mkdir()
Path("patches/step.patch").write_text(
    "--- a/vllm/engine.py\n+++ b/vllm/engine.py\n@@ -1 +1 @@\n-STEP = 1\n+STEP = 2\n"
)
command = [sys.argv[1], "build", WHEEL, "--patches", "patches", "--arch", "sm120", "-o", "out"]
subprocess.run(command, env=os.environ | {"ENGINEKILN_CACHE": "cache"}, check=True)
(built,) = Path("out").iterdir()
assert zipfile.ZipFile(built).read("vllm/engine.py") == b"STEP = 2\n"
