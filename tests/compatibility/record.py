"""Runs a released commit, to record the files that its users keep and the interface it documents.

    mkdir old && git archive 46859d1 | tar -x -C old
    export PYTHONPATH=$PWD/old/python:$PWD/old/tests:$PWD/old/tools
    python tests/compatibility/record.py old tests/compatibility/46859d1

It imports the released commit's modules, and starts a real executor, so it needs the network.
A release's recording is never edited or made again.
"""

import argparse
import json
import shutil
import sys
import tempfile
import venv
from pathlib import Path
from unittest import mock

from references import flags, public_symbols
from support import toy
from support.executor import Executor
from support.interface import json_keys
from support.runfiles import install

from enginekiln.cli import main
from enginekiln.commands.checking import Surveyed

NEXT = toy.ENGINE.replace("return 10", "return 100")
COMPANION = {"flashinfer/__init__.py": "", "flashinfer/engine.py": toy.ENGINE}
SCRIPT = "import sys, pathlib\npathlib.Path(sys.argv[1], 'added.py').write_text('ADDED = 1\\n')\n"
VALUES = {
    "--python": "3.12",
    "--timeout": "9",
    "--arch": "sm120",
    "--memory": "1G",
    "--cpu": "aarch64",
    "--skip": "3",
}


def command_lines(parser, words=()):
    """Yield the shortest line of each command, and that line with each of its options."""
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    for name, inner in groups[0].choices.items() if groups else ():
        yield from command_lines(inner, (*words, name))
    if groups and groups[0].required:
        return

    def with_value(action, flag):
        return [flag] if action.nargs == 0 else [flag, VALUES.get(flag, "word")]

    actions = [action for action in parser._actions[1:] if action not in groups]
    positionals = (action for action in actions if not action.option_strings)
    words = [*words, *(next(iter(action.choices or ["word"])) for action in positionals)]
    options = [(action, flag) for action in actions for flag in action.option_strings]
    needed = dict(reversed([(action, flag) for action, flag in options if action.required]))
    chosen = [needed, *(needed | {action: flag} for action, flag in options)]
    yield from dict.fromkeys(
        " ".join(words + [word for item in given.items() for word in with_value(*item)])
        for given in chosen
    )


def the_parser():
    stop = {"autospec": True, "side_effect": SystemExit}
    with mock.patch.object(argparse.ArgumentParser, "parse_args", **stop) as parse:
        try:
            main([])
        except SystemExit:
            return parse.call_args.args[0]


def save_work_tree(lane, out):
    copy = out / "worktrees" / lane.tree.name
    (copy / "info").mkdir(parents=True)
    for name in ("HEAD", "config", "enginekiln.json", "info/attributes", "info/exclude"):
        shutil.copyfile(lane.tree / ".git" / name, copy / name)
    lane.git("bundle", "create", "--quiet", copy / "commits.bundle", "--all")


def write_custom_lane(project):
    """Pins a lane with overrides and a second CPU, and builds it for two architectures."""
    (own := project.root / "custom").mkdir()
    for cpu in ("x86_64", "aarch64"):
        toy.publish(project.index, "9.2", requires=["unwanted"], cpu=cpu)
        for name in ("unwanted", "added"):
            toy.write_wheel(project.index, {f"{name}.py": ""}, name, "1.0", cpu=cpu)
    project.run("pin", "custom", "vllm==9.2", "--with", "added", "--remove", "unwanted")
    project.run("pin", "custom", "vllm==9.2", "--cpu", "aarch64")
    project.run("build", "custom", "--arch", "sm90,sm120", "-o", own)

    # These two pin the hash of a zip that enginekiln makes, so they need the same bytes from it.
    install(project.index / "vllm-9.1-cp38-abi3-manylinux_2_28_x86_64.whl", own / "site")
    project.run("pin", "installed", "env:custom/site")
    for name, text in (toy.PACKAGE | toy.SDIST_ONLY | {"vllm/engine.py": NEXT}).items():
        (own / "fork" / name).parent.mkdir(parents=True, exist_ok=True)
        (own / "fork" / name).write_text(text)
    project.run("pin", "fork", "custom/fork/", "--binaries", "vllm==9.0")
    for name in ("site", "fork"):  # Archived, so that no linter or test runner takes them for ours.
        shutil.make_archive(own / name, "gztar", own / name)
        shutil.rmtree(own / name)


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
    save_work_tree(lane, out)

    moving = toy.Lane(project, "moving", clash=toy.engine_diff("return 10", "return -10"))
    project.run("upgrade", "moving", "9.1", expect=1)
    (moving.tree / "vllm/engine.py").write_text(NEXT.replace("return 100", "return -100"))
    moving.git("add", ".")
    moving.git("rebase", "--continue")
    save_work_tree(moving, out)
    shutil.copy(project.root / "worktrees/moving.upgrade.json", out / "worktrees")

    write_custom_lane(project)
    for name in ("index", "third_party", "patches/toy", "patches/moving", "built", "custom"):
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
    symbols = {
        file: {
            name: {"parameters": list(s.parameters), "required": s.required}
            for name, s in found.items()
        }
        for file, found in public_symbols(checkout).items()
    }
    interface = {
        "commands": list(command_lines(the_parser())),
        "reports": reported,
        "extension": Surveyed._fields,
        "running_executor": running,
        "symbols": symbols,
        "flags": {name: text.partition("Default: ")[2] for name, text in flags(checkout).items()},
    }
    (out / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    record(*(Path(word).absolute() for word in sys.argv[1:]))
