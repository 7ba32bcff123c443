"""Tests the command line's conventions: help, version, JSON, verbosity and completion."""

import argparse
import json
import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support import toy

from enginekiln import __version__
from enginekiln.base.folders import cache_folder
from enginekiln.cli import make_parser


def commands(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from [command] if command.get_default("run") else []
                yield from commands(command)


def test_the_version(project):
    assert project.run("--version").stdout == f"enginekiln {__version__}\n"


def loaded_modules(project, *words):
    """Run the program as a user does, and list the modules of ours that it has imported."""
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "runpy.run_module('enginekiln', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *words]
    result = subprocess.run(
        command, cwd=project.root, env=project.environment, capture_output=True, check=True
    )
    names = result.stderr.decode().splitlines()[-1].split()
    return {name.removeprefix("enginekiln.") for name in names if name.startswith("enginekiln.")}


@pytest.mark.parametrize("option", ["--version", "--help"])
def test_the_version_and_the_help_load_no_commands_code(project, option):
    loaded = {name for name in loaded_modules(project, option) if not name.startswith("base")}
    assert loaded == {"cli", "cli.commands", "cli.output"}


def test_a_command_loads_no_other_commands_code(project):
    loaded = loaded_modules(project, "build", "vllm==9.0", "--arch=sm120", "-o", "out")
    assert {name for name in loaded if name.startswith("cli.commands.")} == {"cli.commands.build"}
    assert not loaded & {"workspace", "importer", "doctor", "executor"}


def test_the_help_lists_every_command_under_a_task(project):
    text = project.run("--help").stdout
    assert re.search(r"^Build:\n  build .*\n  bundle .*\n  image ", text, re.M)
    listed = set(re.findall(r"^  (\w+)  ", text, re.M))
    assert listed == {command.prog.split()[1] for command in commands(make_parser())}


def test_quiet_and_verbose_work_before_and_after_the_command(project):
    quiet = project.run("-q", "build", "vllm==9.0", "--arch=sm120", "-o", "out")
    assert (quiet.stderr, quiet.stdout.strip()[-4:]) == ("", ".whl")
    toy.publish(project.index, "9.1")
    toy.publish(project.index, "9.2")
    normal = project.run("build", "vllm==9.1", "--arch=sm120", "-o", "out").stderr
    assert "Preparing" in normal
    assert "Getting" not in normal
    assert "Getting" in project.run("build", "vllm==9.2", "--arch=sm120", "-o", "out", "-v").stderr
    for command in commands(make_parser()):
        assert {"[-q]", "[-v]"} <= set(command.format_usage().split())


def test_every_command_takes_json_but_those_that_print_for_another_program():
    without = [c.prog for c in commands(make_parser()) if "--json" not in c.format_usage()]
    assert without == ["enginekiln serve", "enginekiln completion"]


def test_json_is_all_that_a_command_prints(project):
    def run(*words):
        return json.loads(project.run(*words, "--json").stdout)

    toy.publish(project.index, "9.1")
    (project.root / "fix.diff").write_text(toy.engine_diff("return 5", "return 55"))
    assert run("pin", "toy", "vllm==9.0")["path"] == "third_party/lanes/toy.json"
    assert run("import", "toy", "fix.diff")["path"] == "patches/toy/fix.patch"
    assert run("edit", "toy")["path"] == "worktrees/toy"
    assert run("export", "toy") == {"format": 1, "written": [], "removed": []}
    upgraded = run("upgrade", "toy", "9.1")
    assert (upgraded["release"], upgraded["patches"][0]["status"]) == ("vllm 9.1", "applies")
    assert (project.root / run("build", "toy", "--arch=sm120", "-o", "out")["path"]).is_file()
    assert run("bundle", "toy", "--arch=sm120", "-o", "bundle")["path"] == "bundle"


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("enginekiln bu", "build bundle"),
        ("enginekiln build vllm_0", "vllm_0_22 vllm_0_35"),
        ("enginekiln build vllm --arch sm12", "sm120 sm121"),
    ],
)
def test_bash_completes(project, line, offers):
    program = project.root / "enginekiln"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m enginekiln "$@"\n')
    program.chmod(0o755)
    script = """
        eval "$(enginekiln completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1}
        $(complete -p enginekiln | sed 's/.*-F //')
        echo "${COMPREPLY[@]}"
    """
    variables = project.environment | {"PATH": f"{project.root}:{os.environ['PATH']}"}
    said = subprocess.check_output(["bash", "-c", script, "-", line], env=variables, text=True)
    assert said.strip() == offers


def test_a_terminal_gets_a_bar_and_a_log_none(project):
    (project.root / "fix.py").write_text("import vllm\nopen(vllm.__file__, 'a').write('X = 1')\n")
    words = ["import", "vllm==9.0", "fix.py", "--patches"]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, "-m", "enginekiln", *words, "on-a-terminal"]
    subprocess.run(command, cwd=project.root, env=project.environment, stderr=theirs, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 1 << 16):
            shown += chunk
    assert re.search(rb"Unpacking vllm 9.0: +\d+%\|", shown)
    assert "%|" not in project.run(*words, "in-a-log").stderr


def test_the_cache_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("ENGINEKILN_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    usual, chosen = tmp_path / ".cache/enginekiln", tmp_path / "xdg/enginekiln"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_folder() == usual
    monkeypatch.setenv("XDG_CACHE_HOME", str(chosen.parent))
    assert cache_folder() == chosen
    (usual / "repository").mkdir(parents=True)
    assert cache_folder() == chosen
