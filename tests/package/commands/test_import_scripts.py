"""Tests the import of patch scripts, which run unedited in a sandbox."""

import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import toy

from enginekiln.importer.scripts import sandbox
from enginekiln.importer.scripts.output import skipped

PATCHED = {"vllm/engine.py": toy.ENGINE.replace("return 5", "return 55")}
EDIT = "\np = pathlib.Path(p)\np.write_text(p.read_text().replace('return 5', 'return 55'))\n"
SITE = "/usr/local/lib/python3.12/dist-packages"
SED = "sed -i.bak 's/return 5/return 55/' "
DIFF = toy.engine_diff("return 5", "return 55")
FINDERS = {
    "sysconfig": "import sysconfig; p = sysconfig.get_paths()['purelib'] + '/vllm/engine.py'",
    "site": "import site; p = site.getsitepackages()[0] + '/vllm/engine.py'",
    "__file__": "import vllm; p = pathlib.Path(vllm.__file__).with_name('engine.py')",
    "inspect": "import inspect; from vllm.engine import step_5; p = inspect.getfile(step_5)",
    "importlib": "import importlib.util as u; p = u.find_spec('vllm.engine').origin",
    "metadata": "import importlib.metadata as m\n"
    "p = m.distribution('vllm').locate_file('vllm/engine.py')",
    "argument": "import sys; p = sys.argv[1] + '/engine.py'",
    "package variable": "import os; p = os.environ['VLLM_ROOT'] + '/engine.py'",
    "site variable": "import os; p = os.environ['VLLM_ROOT'] + '/vllm/engine.py'",
    "debian": "p = '/usr/local/lib/python3.12/dist-packages/vllm/engine.py'",
    "venv": "import glob; (p,) = glob.glob('/opt/venv/lib/python3.12/site-packages/vllm/eng*.py')",
    "app package": "p = '/app/vllm/engine.py'",
    "app checkout": "root = '/app/vllm'; p = root + '/vllm/engine.py'",
    "working folder": "p = 'vllm/engine.py'",
}
SHELL = {
    "sed": SED + "/usr/local/lib/python3.12/dist-packages/vllm/engine.py",
    "pip show": SED + '"$(pip show vllm | sed -n "s/^Location: //p")/vllm/engine.py"',
    "around python": f"python3 - <<'PY'\nimport pathlib\n{FINDERS['__file__']}{EDIT}PY",
    "its own folder": 'DIR=/etc/fixes\npython3 "$DIR/helper.py"',
    "a fixed python": "/opt/venv/bin/python helper.py",
    "a diff inside": f"patch -p1 -d /opt/venv/lib/python3.12/site-packages <<'EOF'\n{DIFF}EOF",
}


def python(code):
    return f"import pathlib\n{code}\n{FINDERS['sysconfig']}{EDIT}"


@pytest.mark.parametrize("finder", FINDERS)
def test_a_python_script_finds_the_engine(importer, finder):
    importer.release({"vllm/__init__.py": "import torch\n"})
    importer.text("fix.py", f"import pathlib\n{FINDERS[finder]}{EDIT}")
    assert importer.changes() == PATCHED


@pytest.mark.parametrize("kind", SHELL)
def test_a_shell_script_is_known_by_its_content(importer, kind):
    importer.write({"helper.py": python("")})
    importer.text("fix.patch", f"#!/bin/bash\r\nset -eu\r\n{SHELL[kind]}\n")
    assert importer.changes() == PATCHED


@pytest.mark.parametrize(
    "places",
    [
        "/usr/local/lib/python3.*/dist-packages",
        f"{SITE} /opt/venv/lib/python3.12/site-packages /app/vllm",
        "$(find /usr/local /opt /run -type d -name '*-packages')",
    ],
)
def test_a_script_that_tries_several_places_edits_once(importer, places):
    edit = "[ ! -f $site/vllm/engine.py ] || echo 'X = 1' >> $site/vllm/engine.py"
    importer.text("fix.sh", f"for site in {places}; do {edit}; done")
    assert importer.changes() == {"vllm/engine.py": toy.ENGINE + "X = 1\n"}


def test_an_editable_install_is_in_two_places(importer):
    importer.text("fix.sh", f"{SED}/src/vllm/vllm/engine.py\necho 'import os' > {SITE}/os.pth")
    assert importer.changes() == PATCHED | {"site-packages/os.pth": "import os\n"}


@pytest.mark.parametrize(
    "cache", ["/root/.cache/vllm", "/data/vllm", "${VLLM_HOME:-~/.cache/vllm}", "${VLLM_DIR:-/x}"]
)
def test_a_cache_is_not_taken_for_the_package(importer, cache):
    importer.release({"vllm/lora/a.py": "A = 1\n"})
    clear = f"rm -rf {cache}/lora"
    importer.text("fix.sh", f"{SED}{SITE}/vllm/engine.py\n{clear}")
    assert importer.changes() == PATCHED
    importer.text("fix.sh", clear, expect=1)


@pytest.mark.parametrize("path", ["/sgl-workspace/sglang/python", "/opt/sglang/python"])
def test_a_script_finds_sglang_at_its_images_paths(project, path):
    wheel = toy.write_wheel(
        project.root, {"sglang/__init__.py": "", "sglang/a.py": "A = 1\n"}, name="sglang"
    )
    project.import_text("fix.sh", f"cd {path} && echo 'B = 2' >> sglang/a.py", spec=wheel)
    assert toy.members(project.build(wheel))["sglang/a.py"] == b"A = 1\nB = 2\n"


@pytest.mark.parametrize(
    "argument", ["/srv/env/site-packages/vllm/engine.py", "{package}/engine.py"]
)
def test_arguments_and_variables_reach_the_script(importer, argument):
    code = f"import os, pathlib, sys\nassert os.environ['MODE'] == 'x'\np = sys.argv[2]{EDIT}"
    importer.text("fix.py", code, "--env", "MODE=x", "--", "--target", argument)
    assert importer.changes() == PATCHED


def test_patchlib_is_supplied_and_earlier_patches_are_applied(importer):
    code = "import sysconfig\nfrom _patchlib import apply\n"
    code += "apply(sysconfig.get_path('purelib') + '/vllm/engine.py', {!r}, {!r}, {!r}, 'step')"
    importer.text("patch_one.py", code.format("return 5", "return 50", "return 50"))
    importer.text("patch_two.py", code.format("return 50", "return 55", "return 55"))
    for edit, cause in (
        (("return 50", "x", "return 55"), "changed nothing"),
        (("return", "x", "?"), "occurs 12 times"),
    ):
        assert cause in importer.text("again.py", code.format(*edit), expect=1)
    assert (importer.patches / "series").read_text() == "one.patch\ntwo.patch\n"
    assert importer.changes() == PATCHED


def test_backups_are_named_and_left_out_but_copies_stay(importer):
    copies = ("engine.py.orig", "engine.py.pre-fix", "engine_old.py", "engine.py.in")
    code = f"cd {SITE}; cp -r vllm vllm.bak; cd vllm\n"
    code += "".join(f"cp engine.py {name}\n" for name in copies)
    code += "echo 'BASE = \"engine.py.in\"' >> engine.py; python3 -m compileall -q engine.py"
    said = importer.text("fix.sh", code)
    assert [name for name in (*copies, "vllm.bak") if name in said] == [*copies[:2], "vllm.bak"]
    assert "warning" not in said
    assert importer.changes() == {
        "vllm/engine.py": toy.ENGINE + 'BASE = "engine.py.in"\n',
        "vllm/engine_old.py": toy.ENGINE,
        "vllm/engine.py.in": toy.ENGINE,
    }


@pytest.mark.parametrize(
    "folder", ["vllm/backup_$(date +%s)", "vllm/.orig/1", "fix-backups/today/vllm"]
)
def test_a_folder_of_backups_is_left_out_but_one_in_use_stays(importer, folder):
    code = (
        f"cd {SITE}; to={folder}; mkdir -p $to vllm/old; cp vllm/engine.py vllm/vendored.py $to\n"
    )
    code += "cp vllm/engine.py vllm/old; echo 'from .old import engine' >> vllm/engine.py"
    assert "left backups" in importer.text("fix.sh", code)
    assert importer.changes() == {
        "vllm/engine.py": toy.ENGINE + "from .old import engine\n",
        "vllm/old/engine.py": toy.ENGINE,
    }


def test_an_edit_that_hides_its_time_and_a_new_mode_are_found(importer):
    code = f"cd {SITE}/vllm; sed 's/return 5/return 6/' engine.py > /tmp/new\n"
    code += "touch -r engine.py /tmp/new; cp -p /tmp/new engine.py; chmod +x vendored.py"
    importer.text("fix.sh", code)
    assert "new mode 100755" in (importer.patches / "fix.patch").read_text()
    assert importer.changes() == {"vllm/engine.py": toy.ENGINE.replace("return 5", "return 6")}


def test_each_run_of_a_script_is_announced_unless_quiet(importer):
    code = 'test -n "$VLLM_ROOT" && echo "X = 1" > "$VLLM_ROOT/new.py"\n'
    said = importer.text("fix/run.sh", code)
    assert said.startswith("Running run.sh\nRunning run.sh again, in layout 2 of ")
    assert importer.changes() == {"vllm/new.py": "X = 1\n"}
    assert importer.run("fix/run.sh", "--quiet") == ""


def test_links_become_copies(importer):
    importer.write({"fix/tables/a.csv": "1,2\n"})
    code = f'ln -s "$PWD/tables" {SITE}/vllm; cd {SITE}/vllm\n'
    code += f"ln -s engine.py near.py; ln -s {SITE}/vllm/near.py far.py; ln vendored.py hard.py"
    assert "made links" in importer.text("fix/run.sh", code)
    assert importer.changes() == {
        "vllm/tables/a.csv": "1,2\n",
        "vllm/near.py": toy.ENGINE,
        "vllm/far.py": toy.ENGINE,
        "vllm/hard.py": "VENDORED = 1\n",
    }


def test_files_beside_the_package_are_kept_and_those_of_others_named(importer):
    importer.release(requires=["torch==2.13.0"])
    code = f"cd {SITE}; mkdir hooks torch; echo 'import hooks' > hooks.pth\n"
    code += (
        "touch hooks/__init__.py torch/x.py /usr/local/bin/serve; echo >> vllm-9.0.dist-info/WHEEL"
    )
    assert "the files of torch too" in importer.text("one.sh", code, expect=1)
    warnings = [
        line for line in importer.run("one.sh", "--force").splitlines() if "warning" in line
    ]
    for name in ("/usr/local/bin/serve", "torch/x.py", "dist-info/WHEEL"):
        assert any(name in line for line in warnings), name
    importer.text("two.sh", f"echo 'ON = 1' >> {SITE}/hooks/__init__.py")
    assert importer.changes() == {
        "site-packages/hooks.pth": "import hooks\n",
        "site-packages/hooks/__init__.py": "ON = 1\n",
    }


def test_own_files_appear_in_the_folders_that_the_script_names(importer):
    importer.write({"a.py": "A = 1\n", "b.py": "B = 1\n"}, "fix")
    code = f"FROM=/opt/mine\nfor name in ops/a.py b.py; do cp $FROM/$name {SITE}/vllm; done"
    assert "warning" not in importer.text("fix/run.sh", code)
    assert importer.changes() == {"vllm/a.py": "A = 1\n", "vllm/b.py": "B = 1\n"}


@pytest.mark.parametrize("in_git", [True, False])
def test_a_script_runs_in_the_folder_that_its_relative_paths_start_at(importer, in_git):
    importer.write({"repo/vendor/engine/step.diff": DIFF})
    if in_git:
        subprocess.run("git init -q && git add .", shell=True, cwd="repo", check=True)
    code = f"cat ./vendor/engine/*.diff | patch -p1 -d {SITE}; echo 'A = 1' > {SITE}/vllm/a.py"
    importer.text("repo/src/fix/run.sh", code)
    assert importer.changes() == PATCHED | {"vllm/a.py": "A = 1\n"}


def test_own_files_appear_under_the_names_that_dockerfiles_give_them(importer):
    compose = "volumes:\n  - ${ROOT}/fix/new/a.py:/etc/fixes/first.py:ro\n"
    compose += "  # - ./fix/old.py:/etc/fixes/first.py\n  - ./fix/hf_token.txt:/etc/fixes/third\n"
    files = {
        "deploy/compose.yml": compose,
        "Dockerfile.gpu": "COPY --chmod=644 fix/b.txt /srv/second.py\n",
        "mine/fix/new/a.py": "A = 1\n",
        "other/fix/new/a.py": "A = 2\n",
        "mine/fix/old.py": "A = 0\n",
        "mine/fix/b.txt": "B = 1\n",
        "mine/fix/hf_token.txt": "secret",
    }
    importer.write(files, "repo")
    subprocess.run("git init -q && git add .", shell=True, cwd="repo", check=True)
    code = f"cp /etc/fixes/first.py /srv/second.py /etc/fixes/third {SITE}/vllm 2>&-; true"
    importer.text("repo/mine/fix/run.sh", code)
    assert importer.changes() == {"vllm/first.py": "A = 1\n", "vllm/second.py": "B = 1\n"}


def test_what_a_script_installs_is_named_and_left_to_the_image(importer):
    importer.write({"fix/needs.txt": "# Ours\nlisted>=2\nvllm>=8\n"})
    code = f"""set -e; apt-get -y update && sudo apt-get install -y numactl
pip install -q -i https://index.invalid msgpack vllm==9.0 -r needs.txt
uv pip install --system git+https://me:hunter2@git.invalid/o/plugin.git
python3 -m pip uninstall -y old; {SED}{SITE}/vllm/engine.py"""
    said = importer.text("fix/run.sh", code)
    assert "installs or removes numactl, msgpack, listed>=2, plugin.git, old, which" in said
    assert importer.changes() == PATCHED


@pytest.mark.parametrize(
    "wanted", ["vllm==8.0", "-U vllm", "-e .", "/tmp/vllm-9.1-py3-none-any.whl", "git+file:///vllm"]
)
def test_a_script_that_installs_another_engine_is_refused(importer, wanted):
    code = f"pip install {wanted}; {SED}{SITE}/vllm/engine.py"
    assert "another build of the engine" in importer.text("fix.sh", code, expect=1)


def test_only_folders_with_a_link_that_leads_up_are_hidden_from_a_search(tmp_path):
    for link, target in {
        "llvm/build/Release": "..",
        "llvm/include/c": "../lib",
        "X11": ".",
    }.items():
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(target)
    (tmp_path / "llvm/lib").mkdir()
    assert sandbox._loops(tmp_path) == [str(tmp_path / "llvm/build")]


SETTINGS = """import enum, pathlib, torch
from vllm.engine import step_3
SOURCES = pathlib.Path(__file__).parent
SIZES = {"a": step_3()}
SIZES["b"] = 4
DEVICES = torch.cuda.device_count()
WIDTH = 8 if DEVICES else 4
class Kind(enum.Enum):
    A = "a"
@torch.compile
class Layer(torch.nn.Module):
    def forward(self): ...
torch.cuda.init() or exit(3)
"""


def test_a_script_imports_torch_packaging_and_the_engines_settings(importer):
    importer.release({"vllm/settings.py": SETTINGS}, requires=["torch==2.13.0"])
    code = f"""import inspect, pathlib, torch, torch.nn
from importlib.metadata import version
from packaging.version import Version
from vllm import settings
assert Version(version("torch")) == Version("2.13") and torch.__version__ > "2.9"
assert settings.SIZES == dict(a=3, b=4) and settings.Kind("a").name == "A"
assert "def forward" in inspect.getsource(settings.Layer) and not hasattr(settings, "OTHER")
assert settings.SOURCES.parent == pathlib.Path(torch.__file__).parents[1]
print("On", torch.version.cuda, settings.WIDTH)
p = settings.SOURCES / "engine.py"{EDIT}"""
    assert "warning" not in importer.text("fix.py", code)
    assert importer.changes() == PATCHED


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("if settings.WIDTH > 4: pass", "vllm.settings.WIDTH is not known"),
        ("try: assert torch.cuda.is_available()\nexcept BaseException: pass", "add --force"),
        ("if str(torch.version.cuda).startswith('12'): pass", "add --force"),
        (
            "p.write_text(f'CUDA = \"{torch.version.cuda}\"')",
            "torch.version.cuda> into vllm/engine",
        ),
        ("p.write_text(f'HERE = \"{p}\"')", "writes a path of this run into vllm/engine.py"),
    ],
)
def test_no_patch_depends_on_what_the_sandbox_made_up(importer, code, cause):
    importer.release({"vllm/settings.py": SETTINGS}, requires=["torch==2.13.0"])
    text = python("import torch\nfrom vllm import settings") + code
    assert cause in importer.text("fix.py", text, expect=1)


@pytest.mark.parametrize("in_git", [True, False])
def test_a_script_reads_what_it_names_beside_and_above_it_but_no_secret(importer, in_git):
    secrets = ["mods/fix/.env", "mods/fix/hf_token.txt", "mods/fix/guarded.txt", "secrets.sh"]
    importer.write(dict.fromkeys(secrets, "secret"), "repo")
    importer.write({"notes.txt": "secret"}, "home")
    mine = {
        "mods/shared.sh": f'apply() {{ patch -p1 -d {SITE} < "../../diffs/$1"; }}',
        "diffs/step.diff": DIFF,
        "mods/fix/tiles.csv": "1,2\n",
        "mods/fix/tile.py": "TILE = 1\n",
        "mods/fix/files/vllm/ops/a.dat": "A\n",
    }
    importer.write(mine, "repo")
    (importer.root / "repo/mods/fix/guarded.txt").chmod(0o600)
    (importer.root / "repo/mods/fix/linked.py").symlink_to(importer.home / "notes.txt")
    if in_git:
        subprocess.run("git init -q && git add .", shell=True, cwd="repo", check=True)
        importer.write({".gitignore": "local.json", "mods/fix/local.json": "secret"}, "repo")
    importer.write({"untracked.txt": "secret"}, "repo")
    code = f"""set -e; source ../shared.sh; apply step.diff
cp tiles.csv /tmp/tile.py {SITE}/vllm; cp -r /opt/fixes/files/vllm/. {SITE}/vllm
cat .env hf_token.txt guarded.txt linked.py local.json ../../secrets.sh ../../untracked.txt \\
  ../../../home/notes.txt > {SITE}/vllm/seen.txt 2>/dev/null || true"""
    assert "was not shown" in importer.text("repo/mods/fix/run.sh", code)
    assert importer.changes() == PATCHED | {
        "vllm/tiles.csv": "1,2\n",
        "vllm/tile.py": "TILE = 1\n",
        "vllm/ops/a.dat": "A\n",
        "vllm/seen.txt": "",
    }


@pytest.mark.parametrize(
    "line",
    [
        "1 applied, 0 skipped, 0 failed",
        "Done: applied=3 skipped=0 errors: none",
        "Finished without errors or warnings",
        "patching file vllm/errors.py",
        "[fix-skip-empty] patched `missing`",
        "OK: skip empty batches",
        "=== Fix: skip empty launches, and drop a stale warning ===",
        "skip gate present: APPLIED",
        "Patched: tolerate missing scales",
        "checking file a.py\nReversed (or previously applied) patch detected!  Skipping patch.",
        "skip engine.py (already applied)",
        "[SKIP] a.py: already patched\nApplied: 2, Skipped: 1",
        "fix.py:3: SyntaxWarning: invalid escape sequence",
    ],
)
def test_the_output_of_a_complete_run_shows_nothing_skipped(line):
    assert skipped(line) == []


@pytest.mark.parametrize(
    "line",
    [
        "1 applied, 10 skipped, 0 failed",
        "applied=3 failed=1",
        "WARNING: anchor not found in norm.py",
        "[SKIP] hunk 0",
        "anchor not found, or already applied",
        "already applied to a.py, but failed on b.py",
        "Done with 2 errors in all",
        "0 applied, but the anchor is missing in a.py",
        "No anchor found, skipping",
        "Patching engine.py... failed",
        "sed: can't read a.py: No such file or directory",
        "Hunk #2 FAILED at 10.",
    ],
)
def test_the_output_of_a_partial_run_shows_what_was_skipped(line):
    assert skipped(f"Starting\n{line}") == [line]


def test_a_partial_run_is_refused_however_much_follows(importer):
    code = python("print('second anchor not found' + '\\nfine' * 9999)")
    assert "only in part:\n  second anchor not found" in importer.text("fix.py", code, expect=1)
    assert "only in part: second anchor not found" in importer.run("fix.py", "--force")


HALF = DIFF + toy.diff("vllm/vendored.py", "OTHER = 1\n", "OTHER = 2\n")
PATCH, APPLY = f"patch -f -p1 -d {SITE} -r /dev/null", f"git -C {SITE} apply"


@pytest.mark.parametrize(
    "command",
    [
        f"{PATCH} <half.diff",
        f"cat half.diff | {PATCH}",
        f'{SED}{SITE}/vllm/engine.py; {APPLY} "$PWD/half.diff"',
        f"/usr/bin/patch -f -p1 -d {SITE} <half.diff",
        "python3 half.py",
        "python3 - <half.py",
    ],
)
def test_a_failure_that_the_script_hides_is_refused(importer, command):
    importer.write({"half.diff": HALF, "half.py": python("") + "raise SystemExit(1)"})
    error = importer.text("fix.sh", f"{command} >/dev/null 2>&1 || true", expect=1)
    assert "only in part" in error
    assert "--force" in error


@pytest.mark.parametrize(
    "command",
    [
        f"{APPLY} -p4 <fix.diff || {PATCH} <fix.diff",
        f"{PATCH} <fix.diff; patch -N -p1 -d {SITE} <fix.diff || true",
        f"{APPLY} --check <half.diff 2>&- || PYTHONPATH= {PATCH} <fix.diff",
        f'printf "fix.diff\\nfix.diff\\n" >list\n'
        f'while read -r name; do {PATCH} -i "$PWD/$name" || true; done <list',
        f"python3 -c 'exit(1)' || {PATCH} <fix.diff",
    ],
)
def test_a_probe_or_a_second_try_is_no_partial_run(importer, command):
    importer.write({"half.diff": HALF, "fix.diff": DIFF})
    assert "warning" not in importer.text("fix.sh", command)
    assert importer.changes() == PATCHED


@pytest.mark.parametrize("ask", ["import indirect, yaml", "import importlib.metadata"])
def test_a_script_may_use_a_package_that_the_engine_needs_only_indirectly(importer, ask):
    index = importer.root / "index"
    toy.write_wheel(index, {}, "direct", "1", ["indirect", "pyyaml"])
    for name in ("indirect", "pyyaml"):
        toy.write_wheel(index, {}, name, "3.2")
    importer.release(requires=["direct"])
    check = "from importlib.metadata import version\nassert version('indirect') == '3.2'"
    importer.text("fix.py", python(f"{ask}\n{check}"))
    assert importer.changes() == PATCHED
    assert "No module named 'other'" in importer.text("fix.py", python("import other"), expect=1)


@pytest.mark.parametrize(
    ("name", "start", "kind"),
    [
        ("notes.yml", "undo: |", "a YAML file"),
        ("NOTES", "To undo it, run", "a text file"),
        ("fix.pl", "#!/usr/bin/perl", "a program for /usr/bin/perl"),
    ],
)
def test_a_file_that_is_no_script_is_not_run(importer, name, start, kind):
    error = importer.text(name, f"{start}\n  {SHELL['sed']}\n", expect=1)
    assert f"{name} is {kind}" in error
    assert "Running" not in error


@pytest.mark.parametrize(
    ("code", "causes"),
    [
        (
            python("") + "print('half done'); raise ValueError('no anchor')",
            ["status 1", "half done", "no anchor"],
        ),
        ("print('all is well')", ["changed nothing", "all is well"]),
        (python("") + "p.with_name('link.py').symlink_to('/etc/passwd')", ["link.py", "a link"]),
        (python("") + "p.with_name('up').symlink_to('.')", ["vllm/up", "a link"]),
        (python("") + "p.with_name('_C.abi3.so').write_bytes(b'\\0x')", ["binary file"]),
        (python("") + "p.with_name('_D.abi3.so').symlink_to('_C.abi3.so')", ["binary file"]),
        (python("bytearray(5 << 30)"), ["MemoryError"]),
    ],
)
def test_a_run_that_gives_no_patch_is_an_error_with_its_output(importer, code, causes):
    refusal = importer.text("fix.py", code, expect=1)
    assert [cause for cause in causes if cause not in refusal] == []


def attempt(action):
    return python(
        f"try:\n    {action}\n    print('it worked')\nexcept (OSError, KeyError):\n    pass"
    )


@pytest.mark.parametrize("confined", [True, False])
def test_a_script_reaches_nothing_of_the_host(importer, confined):
    """Unconfined, the same attempts succeed, so each of them can tell."""
    importer.write({"notes.txt": "secret"}, "home")
    options = [] if confined else ["--no-sandbox"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        for action in (
            f"open({str(importer.root / 'escaped')!r}, 'w')",
            f"open({str(importer.home / 'notes.txt')!r})",
            f"import socket; socket.create_connection({server.getsockname()}, 2)",
        ):
            said = importer.text("home/fix.py", attempt(action), *options)
            assert importer.changes() == PATCHED
            # It may write anywhere in its own throw-away machine.
            assert ("it worked" in said) != confined or "escaped" in action, action
    assert (importer.root / "escaped").exists() != confined


def test_a_script_gets_neither_variables_nor_its_neighbours_secrets(importer, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    importer.write({".env": "hunter2"})
    code = "import os; assert 'hunter2' not in str(os.environ); assert not os.path.exists('.env')"
    importer.text("fix.py", python(code))


def test_a_hanging_script_is_stopped_with_its_children(project):
    marker = f"{time.time():.6f}"
    code = f"echo waiting; setsid sleep {marker} & sleep {marker}"
    refusal = project.import_text("hang.sh", code, "--timeout", "2", expect=1).stderr
    assert "stopped after 2 s" in refusal
    assert "waiting" in refusal
    time.sleep(0.5)
    assert not [
        p for p in Path("/proc").glob("[0-9]*/cmdline") if marker.encode() in toy.read_or_empty(p)
    ]


def test_a_host_that_cannot_confine_refuses(project):
    project.environment["ENGINEKILN_BWRAP"] = "/bin/false"
    assert "--no-sandbox" in project.import_text("fix.py", python(""), expect=1).stderr
    project.import_text("fix.py", python(""), "--no-sandbox")
    assert project.changed_files() == PATCHED
