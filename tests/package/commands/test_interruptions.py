"""Each command that changes a user's files, killed at every step in turn, or run twice at once.

Commands are forked from this process, which has loaded everything and kept uv's answers.
"""

import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest
from support import toy

from enginekiln import cli
from enginekiln.base import git, locking
from enginekiln.base.errors import InputError
from enginekiln.lanes import pinning, runtime_resolver
from enginekiln.lanes.lane import LANES
from enginekiln.lanes.recipe import find_lane
from enginekiln.patches.series import read_series_if_any
from enginekiln.workspace.lane_series import patched_series

NEXT = "import os\n" + toy.ENGINE.replace("step_4", "fourth").replace("return 7", "return -7")
SERIES = "near.patch\n# off.patch\ntaken.patch\n"
NEAR = "Near\n\n" + toy.engine_diff("return 3", "return -3")
TAKEN = "Taken\n\n" + toy.engine_diff("return 7", "return -7")
# Git calls these between its own writes: while it holds a ref's lock, after each index, and so on.
HOOKS = ("reference-transaction", "post-index-change", "prepare-commit-msg", "post-commit")
HOOK = """#!/bin/sh
echo >> "$STEPS"
left=$LAST_STEP
while read -r _; do left=$((left - 1)); done < "$STEPS"
[ $left != 0 ] || kill -KILL 0
"""
_ANSWERS = {}
# This imports every command now. Otherwise each of the many forks would compile one anew.
cli.make_parser()


class Workspace:
    def __init__(self, root):
        self.root, self.folder, self.log = root, root / "work", root / "log"

    def start(self, *words, last_step=0):
        if child := os.fork():
            return child
        code = 99
        try:
            os.setsid()
            os.closerange(3, 1024)
            locking._locked_folders.clear()
            sys.stdout = sys.stderr = self.log.open("a", buffering=1)
            if last_step:
                self._die_at(last_step)
            code = cli.main(list(words))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def run(self, *words, last_step=0):
        self.log.write_text("")
        return exit_code(self.start(*words, last_step=last_step))

    def do(self, *words):
        assert self.run(*words) == 0, self.log.read_text()

    def _die_at(self, last_step):
        steps, folder, run = self.root / "steps", str(self.folder), git.run
        steps.write_text("")
        os.environ |= {"STEPS": str(steps), "LAST_STEP": str(last_step)}

        def count(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not (is_write or event in ("os.rename", "os.remove", "os.rmdir")):
                return
            path = os.path.abspath(str(arguments[0]))
            matters = not path.endswith(".live") and (is_write or os.path.exists(path))
            if path.startswith(folder) and matters:
                with steps.open("a") as file:
                    file.write("\n")
                if steps.stat().st_size == last_step:
                    os.killpg(0, signal.SIGKILL)

        def run_with_hooks(where, *words, **options):
            is_users = str(where.absolute()).startswith(folder)
            hooks = ("-c", f"core.hooksPath={self.root / 'hooks'}") if is_users else ()
            return run(where, *hooks, *words, **options)

        git.run = run_with_hooks
        sys.addaudithook(count)

    def files(self):
        paths = (path for path in Path().rglob("*") if path.is_file() and ".git" not in path.parts)
        return {str(path): path.read_bytes() for path in paths}

    def restore(self):
        for path in self.folder.iterdir():
            shutil.rmtree(path)
        shutil.copytree(self.root / "saved", self.folder, dirs_exist_ok=True)

    def write(self, files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    def git(self, *words):
        return git.text(Path("worktrees/toy"), *words)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def as_build_reads_it():
    lane = find_lane("toy")
    folders = (lane.patches, lane.patches / "flashinfer")
    return lane.path.read_bytes(), *([p.diff for p in read_series_if_any(f)] for f in folders)


def as_a_copy_reads():
    """Reads a copy of each series' visible files, such as a Docker context would hold."""
    found = [Path("third_party/lanes/toy.json").read_bytes()]
    for series in (Path("patches/toy"), Path("patches/toy/flashinfer")):
        with tempfile.TemporaryDirectory() as name:
            (copy := Path(name, "external/toy/series")).mkdir(parents=True)
            for path in filter(Path.is_file, series.glob("[!.]*")):
                shutil.copy(path, copy)
            try:
                found.append([patch.diff for patch in read_series_if_any(copy)])
            except InputError as error:
                return str(error)
    return tuple(found)


@pytest.fixture
def workspace(project, monkeypatch):
    space = Workspace(project.root)
    space.folder.mkdir()
    monkeypatch.chdir(space.folder)
    for name in [name for name in os.environ if name not in project.environment]:
        monkeypatch.delenv(name)
    for name, value in project.environment.items():
        monkeypatch.setenv(name, value)
    for version, text in (("9.0", toy.ENGINE), ("9.1", NEXT)):
        files = {"flashinfer/__init__.py": "", "flashinfer/engine.py": text}
        toy.write_wheel(project.index, files, name="flashinfer_python", version=version)
        needs = [f"flashinfer-python=={version}"]
        toy.publish(project.index, version, {"vllm/engine.py": text}, needs)
    (project.root / "hooks").mkdir()
    for name in HOOKS:
        (project.root / "hooks" / name).write_text(HOOK)
        (project.root / "hooks" / name).chmod(0o755)
    resolve = pinning.resolve_requirements
    for module in (pinning, runtime_resolver):
        monkeypatch.setattr(module, "resolve_requirements", lambda *key: answer(resolve, key))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Slow, and no kill can tell.
    for version in ("9.1", "9.0"):
        assert cli.main(["pin", "toy", f"vllm=={version}"]) == 0
    series = {"series": SERIES, "near.patch": NEAR, "off.patch": "Off", "taken.patch": TAKEN}
    space.write({f"patches/toy/{name}": text for name, text in series.items()})
    return space


def answer(resolve, key):
    if repr(key) not in _ANSWERS:
        _ANSWERS[repr(key)] = resolve(*key)
    return _ANSWERS[repr(key)]


def pinning_anew(_):
    return "pin", "toy", "vllm==9.1"


def importing(space):
    (space.root / "new.diff").write_text(toy.engine_diff("return 9", "return -9"))
    return "import", "toy", "../new.diff"


def importing_a_dockerfile(space):
    (space.root / "new.py").write_text("NEW = 1\n")
    copy = "COPY new.py /usr/lib/python3/dist-packages/vllm/"
    install = "RUN pip install flashinfer-python==9.1"
    (space.root / "Dockerfile").write_text(f"FROM any\n{copy}\n{install}\n")
    return "import", "toy", "../Dockerfile"


def opening(_):
    return "edit", "toy"


def reopening(space):
    space.do("edit", "toy")
    space.write({"patches/toy/taken.patch": TAKEN + toy.diff("vllm/new.py", None, "NEW = 1\n")})
    return "edit", "toy"


def exporting(space):
    space.do("edit", "toy")
    space.git("reset", "--hard", "HEAD~")
    space.write({"worktrees/toy/vllm/engine.py": toy.ENGINE.replace("return 3", "return 33")})
    space.git("commit", "-a", "--amend", "--no-edit")
    space.write({"worktrees/toy/vllm/new.py": "NEW = 1\n"})
    space.git("add", ".")
    space.git("commit", "-m", "New")
    return "export", "toy"


def upgrading(space):
    space.write({"patches/toy/flashinfer/near.patch": NEAR.replace("vllm/", "flashinfer/")})
    space.do("edit", "toy")
    space.do("edit", "toy/flashinfer")
    return "upgrade", "toy", "9.1"


def upgrading_to_a_conflict(space):
    space.write({"patches/toy/near.patch": toy.engine_diff("step_4", "other")})
    space.do("edit", "toy")
    return "upgrade", "toy", "9.1"


@pytest.mark.parametrize(
    "prepare",
    [
        *(pinning_anew, importing, importing_a_dockerfile, opening, reopening, exporting),
        *(upgrading, upgrading_to_a_conflict),
    ],
)
def test_a_killed_command_leaves_the_old_state_or_the_new_and_finishes_later(workspace, prepare):
    command, conflicts = prepare(workspace), prepare is upgrading_to_a_conflict
    shutil.copytree(workspace.folder, workspace.root / "saved")
    old, files = as_build_reads_it(), workspace.files()
    assert workspace.run(*command) == conflicts, workspace.log.read_text()
    assert workspace.files() != files
    new, files = as_build_reads_it(), workspace.files()
    for step in itertools.count(1):
        workspace.restore()
        if workspace.run(*command, last_step=step) != -signal.SIGKILL:
            break
        seen = as_a_copy_reads()
        assert seen in (old, new) or "half changed" in seen, step
        # Reading finishes the change, so it is left to the command as well, on another copy.
        if any(Path(f, "enginekiln.unfinished").exists() for f in ("patches/toy", LANES)):
            copy = shutil.copytree(workspace.folder, workspace.root / f"copy{step}")
            os.chdir(copy)
        assert as_build_reads_it() in (old, new), step
        os.chdir(workspace.folder)
        assert workspace.run(*command) == conflicts, (step, workspace.log.read_text())
        assert workspace.files() == files, step
        if conflicts:
            assert "near.patch is in conflict" in workspace.log.read_text(), step
        elif Path("worktrees").exists():
            for series in patched_series(find_lane("toy")):
                assert series.tree.state.series == series.digest, step
                assert not series.tree.has_unexported_work, step
    print(f"killed at {step - 1} steps")
    assert step > 2


def kill_while_rebasing(space):
    command = upgrading(space)
    shutil.copytree(space.folder, space.root / "saved")
    steps = itertools.count(1)
    while not Path("worktrees/toy/.git/rebase-merge/done").exists():
        space.restore()
        assert space.run(*command, last_step=next(steps)) == -signal.SIGKILL
    return command


def test_what_is_done_after_a_killed_upgrade_is_not_lost(workspace):
    command = kill_while_rebasing(workspace)
    workspace.write({"worktrees/toy/vllm/mine.py": "MINE = 1\n"})
    workspace.do(*importing(workspace))
    workspace.do(*command)
    assert Path("patches/toy/series").read_text() == "near.patch\n# off.patch\nnew.patch\n"
    branch = workspace.log.read_text().partition("on the branch ")[2].partition(".")[0]
    assert workspace.git("show", f"{branch}:vllm/mine.py") == "MINE = 1"


def test_a_killed_rebase_with_no_saved_state_is_not_called_a_conflict(workspace):
    kill_while_rebasing(workspace)
    sync = find_lane("toy").root / "worktrees/toy/.git/enginekiln.json"
    sync.write_text(sync.read_text().replace(',\n  "moving": "series"', ""))
    assert workspace.run("export", "toy") == 1
    assert "not at a conflict" in workspace.log.read_text()


def test_a_script_that_could_run_twice_is_imported_once(workspace):
    (workspace.root / "add.sh").write_text('echo "$2 = 1" >> "$1/engine.py"\n')
    command = "import", "toy", "../add.sh", "--no-sandbox", "--", "{package}"
    assert [workspace.run(*command, name) for name in "AAB"] == [0, 1, 0]
    assert Path("patches/toy/series").read_text() == SERIES + "add.patch\nadd-2.patch\n"


def test_commands_wait_for_the_folder_whatever_their_cache_and_path(workspace, monkeypatch):
    export, (_, _, diff) = exporting(workspace), importing(workspace)
    (workspace.root / "link").symlink_to(workspace.folder / "patches/toy")
    before = workspace.files()
    workspace.log.write_text("")
    with locking.exclusive_folder(Path("patches/toy")):
        children = [workspace.start(*export)]
        monkeypatch.setenv("ENGINEKILN_CACHE", str(workspace.root / "other"))
        children.append(workspace.start("import", "vllm==9.0", diff, "--patches", "../link"))
        while workspace.log.read_text().count("Waiting for another command") < 2:
            for child in children:
                assert not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            time.sleep(0.01)
        assert workspace.files() == before
    exported, imported = map(exit_code, children)
    text = b"".join(diff.render() for diff in as_build_reads_it()[1])
    assert (imported, b"return -9" in text) == (0, True)
    # An export that comes second is refused, as it would undo the import.
    assert (exported, b"NEW = 1" in text) in ((0, True), (1, False))
