"""Scripts run unedited, and confined."""

import socket
import time
from pathlib import Path

import pytest
from support import toy

PATCHED = {"vllm/engine.py": toy.ENGINE.replace("return 5", "return 55")}
EDIT = "\np = pathlib.Path(p)\np.write_text(p.read_text().replace('return 5', 'return 55'))\n"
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
    "a diff inside": f"patch -p1 -d /opt/venv/lib/python3.12/site-packages <<'EOF'\n{DIFF}EOF",
}


def python(code):
    return f"import pathlib\n{code}\n{FINDERS['sysconfig']}{EDIT}"


@pytest.mark.parametrize("finder", FINDERS)
def test_a_python_script_finds_the_engine(project, finder):
    toy.publish(project.index, changes={"vllm/__init__.py": "import torch\n"})
    project.import_text("fix.py", f"import pathlib\n{FINDERS[finder]}{EDIT}")
    assert project.changed_files() == PATCHED


@pytest.mark.parametrize("kind", SHELL)
def test_a_shell_script_is_known_by_its_content(project, kind):
    (project.root / "helper.py").write_text(python(""))
    project.import_text("fix.patch", f"#!/bin/bash\r\nset -eu\r\n{SHELL[kind]}\n")
    assert project.changed_files() == PATCHED


@pytest.mark.parametrize("path", ["/sgl-workspace/sglang/python", "/opt/sglang/python"])
def test_sglangs_fixed_paths(project, path):
    wheel = toy.write_wheel(
        project.root, {"sglang/__init__.py": "", "sglang/a.py": "A = 1\n"}, name="sglang"
    )
    project.import_text("fix.sh", f"cd {path} && echo 'B = 2' >> sglang/a.py", spec=wheel)
    assert toy.members(project.build(wheel))["sglang/a.py"] == b"A = 1\nB = 2\n"


@pytest.mark.parametrize(
    "argument", ["/srv/env/site-packages/vllm/engine.py", "{package}/engine.py"]
)
def test_arguments_and_variables_reach_the_script(project, argument):
    code = f"import os, pathlib, sys\nassert os.environ['MODE'] == 'x'\np = sys.argv[2]{EDIT}"
    project.import_text("fix.py", code, "--env", "MODE=x", "--", "--target", argument)
    assert project.changed_files() == PATCHED


def test_patchlib_is_supplied_and_earlier_patches_are_applied(project):
    code = "import sysconfig\nfrom _patchlib import apply\n"
    code += "apply(sysconfig.get_path('purelib') + '/vllm/engine.py', {!r}, {!r}, {!r}, 'step')"
    project.import_text("patch_one.py", code.format("return 5", "return 50", "return 50"))
    project.import_text("patch_two.py", code.format("return 50", "return 55", "return 55"))
    assert project.changed_files() == PATCHED
    for edit, cause in (
        (("return 50", "x", "return 55"), "changed nothing"),
        (("return", "x", "?"), "occurs 12 times"),
    ):
        assert cause in project.import_text("again.py", code.format(*edit), expect=1).stderr
    assert (project.patches / "series").read_text() == "one.patch\ntwo.patch\n"


def test_backups_and_bytecode_stay_out_and_a_partial_run_is_shown(project):
    code = f"import compileall, shutil\n{FINDERS['sysconfig']}\n"
    code += "for end in ('.orig', '.bak', '.pre-fix', '_saved.py'): shutil.copy(p, p + end)\n"
    code += (
        "shutil.copy(p, p.replace('engine.py', 'before.py')); compileall.compile_file(p, quiet=1)\n"
    )
    result = project.import_text("fix.py", python(code + "print('second anchor not found')"))
    assert "warning: " in result.stderr
    assert "only in part: second anchor not found" in result.stderr
    assert project.changed_files() == PATCHED


@pytest.mark.parametrize(
    ("code", "causes"),
    [
        (
            python("") + "print('half done'); raise ValueError('no anchor')",
            ["status 1", "half done", "no anchor"],
        ),
        ("print('all is well')", ["changed nothing", "all is well"]),
        (
            python("") + "(p.parent.parent / 'mine.py').write_text('X = 1\\n')",
            ["mine.py", "not part of the package"],
        ),
        (python("") + "p.with_name('link.py').symlink_to('/etc/hostname')", ["a link"]),
        (python("") + "p.with_name('_C.abi3.so').write_bytes(b'\\0x')", ["binary file"]),
        (python("bytearray(5 << 30)"), ["MemoryError"]),
    ],
)
def test_a_run_that_gives_no_patch_is_an_error_with_its_output(project, code, causes):
    refusal = project.import_text("fix.py", code, expect=1).stderr
    assert [cause for cause in causes if cause not in refusal] == []
    assert list(project.patches.iterdir()) == []


def attempt(action):
    return python(
        f"try:\n    {action}\n    print('it worked')\nexcept (OSError, KeyError):\n    pass"
    )


@pytest.mark.parametrize("confined", [True, False])
def test_a_script_reaches_nothing_of_the_host(project, confined):
    """Unconfined, the same attempts succeed, so each of them can tell."""
    home = Path(project.environment["HOME"])
    home.mkdir()
    (home / "token.txt").write_text("secret")
    options = [] if confined else ["--no-sandbox"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        for action in (
            f"open({str(project.root / 'escaped')!r}, 'w')",
            f"open({str(home / 'token.txt')!r})",
            f"import socket; socket.create_connection({server.getsockname()}, 2)",
        ):
            result = project.import_text("home/fix.py", attempt(action), *options)
            assert ("it worked" in result.stderr) != confined, action
            project.write_series()
            (project.patches / "fix.patch").unlink()
    assert (project.root / "escaped").exists() != confined


def test_a_script_gets_neither_variables_nor_its_neighbours_secrets(project):
    project.environment["API_TOKEN"] = "secret"
    (project.root / ".env").write_text("secret")
    code = "import os; assert 'secret' not in str(os.environ); assert not os.path.exists('.env')"
    project.import_text("fix.py", python(code))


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
