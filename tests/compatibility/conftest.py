import json
import shutil
import subprocess
from pathlib import Path

import pytest

RECORDED = Path(__file__).with_name("f822e0c")


@pytest.fixture(scope="session")
def interface():
    return json.loads((RECORDED / "interface.json").read_text())


@pytest.fixture
def kept(project):
    """A project as the released commit left it. See record.py."""
    shutil.rmtree(project.index)
    files = RECORDED / "project"
    for path in filter(Path.is_file, files.rglob("*")):
        name = path.relative_to(files)
        if name.parts[0] == "worktrees" and len(name.parts) > 2:
            name = Path(*name.parts[:2], ".git", *name.parts[2:])
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, project.root / name)
    for tree in project.root.glob("worktrees/*/.git"):
        for words in (
            "init --quiet --template=",
            "fetch --quiet --update-head-ok .git/commits.bundle refs/*:refs/*",
            "reset --quiet --hard",
        ):
            command = ["git", *words.split()]
            subprocess.run(command, cwd=tree.parent, env=project.environment, check=True)
    return project
