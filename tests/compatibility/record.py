"""Lets a released commit write what users keep, and describes its interface.

    mkdir old && git archive f822e0c | tar -x -C old
    PYTHONPATH=$PWD/old/python:$PWD/tests python tests/compatibility/record.py old NEW_FOLDER

It starts a real executor, and reads the lane `vllm`, so it needs the network. What it wrote for a
release is never edited or written again.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from unittest import mock

import tomllib
from support import toy
from support.executor import Executor
from support.interface import json_keys
from support.runfiles import install

from enginekiln.cli import main

NEXT = toy.ENGINE.replace("return 10", "return 100")
COMPANION = {"flashinfer/__init__.py": "", "flashinfer/engine.py": toy.ENGINE}
SCRIPT = "import sys, pathlib\npathlib.Path(sys.argv[1], 'added.py').write_text('ADDED = 1\\n')\n"
VALUES = {"--python": "3.12", "--timeout": "9", "--arch": "sm120", "--memory": "1G"}


def command_lines(parser, words=()):
    """The shortest line of each command, and that line with each of its flags."""
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for name, inner in groups[0].choices.items() if groups else ():
        yield from command_lines(inner, (*words, name))
    if groups:
        return

    def spelled(action, flag):
        return [flag] if action.nargs == 0 else [flag, VALUES.get(flag, "word")]

    actions = parser._actions[1:]
    words = [*words, *("word" for action in actions if not action.option_strings)]
    flags = [(action, flag) for action in actions for flag in action.option_strings]
    needed = dict(reversed([(action, flag) for action, flag in flags if action.required]))
    chosen = [needed, *(needed | {action: flag} for action, flag in flags)]
    yield from dict.fromkeys(
        " ".join(words + [word for item in given.items() for word in spelled(*item)])
        for given in chosen
    )


def the_parser():
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_args", **stop) as parse:
        try:
            main([])
        except SystemExit:
            return parse.call_args.args[0]


def keep_work_tree(lane, out):
    kept = out / "worktrees" / lane.tree.name
    (kept / "info").mkdir(parents=True)
    for name in ("HEAD", "config", "enginekiln.json", "info/attributes", "info/exclude"):
        shutil.copyfile(lane.tree / ".git" / name, kept / name)
    lane.git("bundle", "create", "--quiet", kept / "commits.bundle", "--all")


def write_project(project, out):
    toy.write_wheel(project.index, COMPANION, "flashinfer_python", "1.0")
    toy.publish(project.index, requires=["flashinfer-python==1.0"])
    toy.publish(project.index, "9.1", {"vllm/engine.py": NEXT})

    lane = toy.Lane(project)
    (project.root / "first.diff").write_text(toy.engine_diff("return 1\n", "return -1\n"))
    (project.root / "add.py").write_text(SCRIPT)
    project.run("import", "toy", "add.py", "--", "{package}")
    project.run("import", "toy", "first.diff")
    change = toy.engine_diff("return 3", "return -3").replace("vllm/", "flashinfer/")
    (project.root / "inner.diff").write_text(change)
    project.run("import", "toy/flashinfer", "inner.diff")
    project.run("edit", "toy")
    lane.replace("return 10", "return -10")
    lane.git("commit", "-am", "Negate the tenth step\n\nIt counts down.")
    project.run("export", "toy")
    project.run("build", "toy", "--arch", "sm120", "-o", "built")
    lane.replace("return 5", "return -5")
    lane.git("commit", "-am", "Not exported")
    keep_work_tree(lane, out)

    moving = toy.Lane(project, "moving", clash=toy.engine_diff("return 10", "return -10"))
    project.run("upgrade", "moving", "9.1", expect=1)
    (moving.tree / "vllm/engine.py").write_text(NEXT.replace("return 100", "return -100"))
    moving.git("add", ".")
    moving.git("rebase", "--continue")
    keep_work_tree(moving, out)
    shutil.copy(project.root / "worktrees/moving.upgrade.json", out / "worktrees")

    for name in ("index", "third_party", "patches/toy", "patches/moving", "built"):
        shutil.copytree(project.root / name, out / name)


def reports(project):
    venv.create(project.root / "venv", symlinks=True)
    (site,), (wheel,) = project.root.glob("venv/lib/*/site-packages"), project.root.glob("built/*")
    install(wheel, site)
    for line, code in {
        f"inspect built/{wheel.name}": 0,
        "check toy": 0,
        "check vllm==9.1 --patches patches/moving": 1,
        "extensions toy": 0,
        "doctor --python venv --lane toy --arch sm90": 1,
        "executor status --dir server": 1,
    }.items():
        report = json.loads(project.run(*line.split(), "--json", expect=code).stdout)
        yield f"{line} --json", {"code": code, "keys": sorted(json_keys(report))}


def write_executors(root, out):
    options = ("--tls", "--name", "localhost", "--store", "2G", "--gpus", "sm90,sm120")
    with Executor(root / "server", *options) as server:
        status = server.status()
        server.run("certify", "worker", "-o", root / "credentials")
        worker = Executor(root / "worker")
        options = ("--credentials", root / "credentials", "--worker-cache", "500M", "--jobs", 3)
        worker.run("join", f"localhost:{server.address.split(':')[1]}", *options)
        worker.run("stop")
    for name in ("server", "worker"):
        (out / name).mkdir()
        for file in ("settings.json", ".run.lock"):
            shutil.copyfile(root / name / file, out / name / file)
    return sorted(json_keys(status | {"workers": list(status["workers"].values())}))


def record(checkout, out):
    with tempfile.TemporaryDirectory() as scratch:
        project = toy.Project(Path(scratch))
        write_project(project, out / "project")
        running = write_executors(project.root, out / "project")
        reported = dict(reports(project))
    command = [sys.executable, "-m", "enginekiln", "extensions", "vllm", "--json"]
    interface = {
        "scripts": tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"],
        "commands": list(command_lines(the_parser())),
        "reports": reported,
        "extension": list(json.loads(subprocess.check_output(command))["extensions"][0]),
        "running_executor": running,
    }
    (out / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    record(*(Path(word).absolute() for word in sys.argv[1:]))
