"""Imports in the test's own process, with git as the judge of what was stored."""

import os
import subprocess

from support import toy

from enginekiln.cli import main
from enginekiln.fetch.pip_client import _ask_pip


class Importer:
    def __init__(self, project, monkeypatch, capsys):
        self.root, self.patches, self._capsys = project.root, project.patches, capsys
        self.home = self.root / "home"
        self.home.mkdir()
        for name, value in project.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(self.root)
        _ask_pip.cache_clear()  # It would still name an earlier test's index.
        self.release()

    def release(self, changes=None, requires=()):
        self.stock = toy.PACKAGE | toy.WHEEL_ONLY | (changes or {})
        self.wheel = toy.write_wheel(self.root, self.stock, requires=requires)

    def write(self, files, folder="."):
        for name, text in files.items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())

    def run(self, source, *options, expect=0):
        """What it says."""
        before = sorted(self.patches.glob("*.patch"))
        code = main(["import", str(self.wheel), source, "--patches", "patches", *options])
        said = self._capsys.readouterr().err
        assert code == expect, said
        assert code == 0 or sorted(self.patches.glob("*.patch")) == before
        return said

    def text(self, name, text, *options, expect=0):
        self.write({name: text})
        return self.run(name, *options, expect=expect)

    def changes(self):
        """What `git apply` makes of the series, which is then removed."""
        stock = {name: text for name, text in self.stock.items() if isinstance(text, str)}
        self.write(stock, "applied")
        folder, series = self.root / "applied", self.patches / "series"
        environment = os.environ | {"GIT_CEILING_DIRECTORIES": str(self.root)}
        for patch in (self.patches / name for name in series.read_text().split()):
            subprocess.run(["git", "apply", patch], cwd=folder, env=environment, check=True)
            patch.unlink()
        series.unlink()
        files = dict.fromkeys(stock)
        for path in [path for path in folder.rglob("*") if path.is_file()]:
            files[path.relative_to(folder).as_posix()] = path.read_bytes().decode()
            path.unlink()
        return {name: text for name, text in files.items() if text != stock.get(name)}
