"""Runs the tutorial's commands up to the server's reply, with a toy in place of the release."""

import json
import shlex
import subprocess
from pathlib import Path

from support import manual, served

SETTINGS = 'import os\nKEEP = os.environ.get("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "5")\n'
# The toy's reply shows the setting that the tutorial changes.
KERNEL = served.KERNEL.replace("return text", "from .envs import KEEP\n    return KEEP")


def test_five_commands_serve_a_patched_model(machine, project):
    files = {"vllm/envs.py": SETTINGS, "vllm/kernel.py": KERNEL}
    served.publish_vllm(project.index, "0.28.0", files)
    hub = project.root / "home/.cache/huggingface"
    (hub / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct").mkdir(parents=True)
    (program := project.root / "bin/enginekiln").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.join(machine.command)} "$@"\n')
    program.chmod(0o755)
    path = f"{program.parent}:{project.environment['PATH']}"
    variables = project.environment | {"PATH": path, "HF_HOME": str(hub), "no_proxy": "localhost"}
    blocks = manual.blocks(Path("docs/tutorial.md"))
    curl = next(block for block in blocks if block.startswith("curl"))
    install, *setting_up, serve = "".join(blocks[: blocks.index(curl)]).splitlines()
    assert (install, len(setting_up)) == ("pip install .", 3)
    port = served.free_port()
    script = "\n".join([*setting_up, f"exec {serve} --port {port}"])
    log = project.root / "log"
    with served.in_background(["bash", "-ec", script], project.root, variables, log) as shell:
        shell.until_said("Serving at")
        ask = ["bash", "-c", curl.replace(":8000", f":{port}")]
        assert json.loads(subprocess.check_output(ask, env=variables))["choices"][0]["text"] == "75"
        shell.end()
