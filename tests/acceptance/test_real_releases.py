"""`check`, `upgrade` and `doctor` on vLLM's real releases."""

import difflib
import json
import shutil
import sys
import zipfile

import pytest
from support.toy import GIT_USER, diff, members

from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import named_file
from enginekiln.lanes.specs import resolve
from enginekiln.lanes.target import Target


@pytest.fixture
def checkout(clone):
    made = clone()
    python_path = ":".join(sys.path)
    made.python = lambda *words, **more: made.run(
        sys.executable, "-m", *words, PYTHONPATH=python_path, **more
    )
    return made


def python_files(version):
    with zipfile.ZipFile(named_file(resolve(f"vllm=={version}", Target()).release.wheel)) as wheel:
        names = (name for name in wheel.namelist() if name.endswith(".py"))
        return {name: wheel.read(name).decode() for name in names if name.startswith("vllm/v1/")}


def imports_near_a_change(old, new):
    """Yields a file, and an import in it that upstream kept, two lines after one of its edits."""
    for path in sorted(old.keys() & new.keys()):
        lines, later = old[path].splitlines(True), new[path].splitlines(True)
        for kind, start, stop, _, _ in difflib.SequenceMatcher(None, lines, later).get_opcodes():
            line = lines[start + 2] if kind == "equal" and 0 < start < stop - 6 else ""
            if line.startswith("from vllm.") and "(" not in line:
                yield path, line


def test_an_upgrade_shows_every_status(checkout):
    old, new = python_files("0.30.0"), python_files("0.31.0")
    near, line = next(imports_near_a_change(old, new))
    same = next(path for path in old if old[path] and old[path] == new.get(path))
    taken = next(path for path in old if path != near and old[path] != new.get(path, old[path]))
    marked = line.replace("\n", "  # mine\n")
    patches = {
        "clean.patch": diff(same, old[same], old[same] + "MINE = 1\n"),
        "near.patch": diff(near, old[near], old[near].replace(line, marked, 1)),
        "taken.patch": diff(taken, old[taken], new[taken]),
        "drafter.patch": (
            checkout.root / "patches/vllm/quantized-dflash-drafter.patch"
        ).read_text(),
    }
    lanes, folder = checkout.root / "third_party/lanes", checkout.root / "patches/copy"
    shutil.copyfile(lanes / "vllm.json", lanes / "copy.json")
    folder.mkdir()
    for name, text in (patches | {"series": "\n".join(patches)}).items():
        (folder / name).write_text(text)

    check = ("enginekiln", "check", "vllm==0.31.0", "--patches", folder, "--json")
    report = json.loads(checkout.python(*check, expect=1).stdout)["patches"]
    assert [patch["status"] for patch in report] == ["applies", "merged", "upstreamed", "conflict"]

    stopped = checkout.python("enginekiln", "upgrade", "copy", "0.31.0", expect=1)
    assert "drafter.patch" in stopped.stdout + stopped.stderr
    assert (lanes / "copy.json").read_bytes() == (lanes / "vllm.json").read_bytes()
    checkout.run("git", "-C", "worktrees/copy", "rebase", "--skip", **GIT_USER)
    assert (
        "cumem_allocator can be compiled" in checkout.python("enginekiln", "export", "copy").stdout
    )

    assert (folder / "series").read_text().split() == ["clean.patch", "near.patch"]
    assert Lane.read(lanes / "copy.json").release.wheel.version == "0.31.0"
    built = checkout.python("enginekiln", "build", "copy", "--arch", "sm120", "-o", "out").stdout
    files = members(checkout.root / built.strip())
    assert files[same].decode() == new[same] + "MINE = 1\n"
    assert files[near].decode() == new[near].replace(line, marked, 1)


def test_doctor_finds_each_fault_of_a_real_install(checkout):
    venv = checkout.root / "venv"
    checkout.python("uv", "venv", "--python", sys.executable, venv)

    def install(wheel):
        checkout.python("uv", "--no-cache", "pip", "install", "--no-deps", "--python", venv, wheel)

    def errors(check, arch="sm120"):
        command = ("doctor", "--python", venv, "--lane", "vllm", "--arch", arch, "--json")
        findings = json.loads(checkout.python("enginekiln", *command, expect=1).stdout)["findings"]
        return " ".join(
            f["problem"] for f in findings if (f["level"], f["check"]) == ("error", check)
        )

    built = checkout.python("enginekiln", "build", "vllm", "--arch", "sm120", "-o", "out").stdout
    install(built.strip())
    assert errors("engine") == errors("files") == errors("gpu") == ""
    assert "GPU code for sm120" in errors("gpu", "sm90")

    (patched,) = venv.glob("lib/*/site-packages/vllm/model_executor/models/qwen3_dflash.py")
    patched.write_text(patched.read_text() + "# by hand\n")
    assert "qwen3_dflash.py" in errors("files")

    older = Lane.read(checkout.root / "third_party/lanes/vllm_0_22.json")
    (torch,) = (pin for pin in older.runtime if pin.name == "torch")
    install(named_file(torch))
    assert torch.version in errors("packages")

    install(named_file(resolve("vllm==0.30.0", Target()).release.wheel))
    assert "upstream" in errors("engine")
