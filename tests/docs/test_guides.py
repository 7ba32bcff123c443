"""Runs the shell blocks of the guides, with small releases in place of the real ones."""

import re
import subprocess
import sys

from support import toy
from support.runfiles import runfile

LONG_AGO = "def keep_alive():\n    seconds = 5\n    return seconds\n"


def run_guide(project, variable):
    blocks = re.findall(r"^```sh\n(.*?)^```", runfile(variable).read_text(), re.M | re.S)
    prelude = f'set -e\nenginekiln() {{ "{sys.executable}" -m enginekiln "$@"; }}\n'
    result = subprocess.run(
        ["bash", "-c", prelude + "".join(blocks)],
        cwd=project.root,
        env=project.environment | toy.GIT_USER,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_from_a_dockerfile_to_a_wheel(project):
    toy.publish(project.index, "0.28.0", {"vllm/server.py": LONG_AGO}, requires=["torch==2.13.0"])
    toy.write_wheel(
        project.index, {"torch/version.py": "cuda = '13.0'\n"}, name="torch", version="2.13.0"
    )
    (project.root / "fix_keep_alive.py").write_text(
        "p = '/usr/local/lib/python3.12/dist-packages/vllm/server.py'\n"
        "text = open(p).read()\nopen(p, 'w').write(text.replace('= 5', '= 60'))\n"
    )
    (project.root / "pr-1234.diff").write_text(toy.engine_diff("return 5", "return 55"))
    (project.root / "overlay").mkdir()
    (project.root / "overlay/vendored.py").write_text("VENDORED = 2\n")
    assert "No errors." in run_guide(project, "DOCKERFILE_GUIDE")
    (site,) = project.root.glob("env/lib/*/site-packages/vllm")
    assert "seconds = 60" in (site / "server.py").read_text()
    assert "return 55" in (site / "engine.py").read_text()
    assert (site / "vendored.py").read_text() == "VENDORED = 2\n"


def test_upgrade_a_lane(project):
    for version, text in (
        ("0.30.99", toy.ENGINE),
        ("0.31.0", toy.ENGINE.replace("return 5", "return 6")),
    ):
        toy.publish(project.index, version, {"vllm/engine.py": text})
    fixed_otherwise, kept = (
        toy.engine_diff("return 5", "return 55"),
        toy.engine_diff("return 9", "return 99"),
    )
    lane = toy.Lane(project, "vllm", "0.30.99", fixed=fixed_otherwise, kept=kept)
    assert "conflict   fixed.patch" in run_guide(project, "UPGRADE_GUIDE")
    expected = toy.ENGINE.replace("return 5", "return 6").replace("return 9", "return 99")
    assert lane.built("vllm")["vllm/engine.py"].decode() == expected
