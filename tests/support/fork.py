"""A fork of the toy release, as a git repository."""

import shutil
import subprocess

from support import toy

OTHERS = {
    "vllm/old.py": "OLD = 1\n",
    "vllm/notes.txt": "1\n",
    "csrc/cpu/kernel.cpp": "// 1\n",
    "requirements/cuda.txt": "torch==2\n",
}


class Fork:
    """A repository whose first commit has the sources of the release 9.0."""

    def __init__(self, project):
        self.project, self.folder = project, project.root / "my fork"
        self.folder.mkdir()
        self.git("init", "--initial-branch=main")
        self.commit(toy.PACKAGE | toy.SDIST_ONLY | OTHERS)
        self.git("tag", "v9.0")
        generated = {"vllm/_version.py": "VERSION = 9\n"}
        only = {name: text for name, text in OTHERS.items() if "vllm/" not in name}
        packed = {"vllm/old.py": "OLD = 1\n", **generated}
        toy.publish(project.index, "9.0", packed, ["torch==2"], only | {"vllm/notes.txt": "1\n"})

    def git(self, *words):
        variables = self.project.environment | toy.GIT_USER
        return subprocess.check_output(["git", *words], cwd=self.folder, env=variables, text=True)

    def commit(self, files):
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)
        self.git("add", "--all")
        self.git("commit", "--message", "More")
        return self.git("rev-parse", "HEAD").strip()

    def publish(self, server):
        shutil.rmtree(server.folder / "fork.git", ignore_errors=True)
        self.git("clone", "--quiet", "--bare", ".", server.folder / "fork.git")
        self.git("-C", server.folder / "fork.git", "update-server-info")
        return f"git+{server.with_login}/fork.git"
