import json
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def interface():
    return json.loads((HERE / "46859d1/interface.json").read_text())


@pytest.fixture(params=["f822e0c", "46859d1"])
def stored(project, request):
    """A project as a released commit left it. See record.py."""
    project.recorded_by = request.param
    shutil.rmtree(project.index)
    files = HERE / request.param / "project"
    for path in filter(Path.is_file, files.rglob("*")):
        name = path.relative_to(files)
        if name.parts[0] == "worktrees" and len(name.parts) > 2:
            name = Path(*name.parts[:2], ".git", *name.parts[2:])
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, project.root / name)
    for archive in project.root.glob("custom/*.tar.gz"):
        shutil.unpack_archive(archive, str(archive).removesuffix(".tar.gz"), filter="data")
    for tree in project.root.glob("worktrees/*/.git"):
        for words in (
            "init --quiet --template=",
            "fetch --quiet --update-head-ok .git/commits.bundle refs/*:refs/*",
            "reset --quiet --hard",
        ):
            command = ["git", *words.split()]
            subprocess.run(command, cwd=tree.parent, env=project.environment, check=True)
    return project
