"""The machine that a script sees: the engine, its own files, a Python, and room to write."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import packaging

from enginekiln.base import git
from enginekiln.engines.source import File, SourceTree
from enginekiln.importer.paths import required_packages
from enginekiln.importer.scripts import sandbox
from enginekiln.importer.scripts.belongings import Belongings
from enginekiln.importer.scripts.expectations import OURS, PYTHON, Place
from enginekiln.importer.scripts.stage import entries
from enginekiln.patches.patching import write_file

OWN = f"{OURS}/files"
FOLDERS = ("root", "tmp", "var/tmp", "var/log", "usr/local/bin", "opt")
KIT, _LOG, _SITE, _HOST_PYTHON = (f"{OURS}/{name}" for name in ("kit", "log", "site", "python"))
_GUEST = Path(__file__).with_name("guest")
_PROGRAM = re.compile(r"/bin/(python[\d.]*|pip3?|activate)$")
_SCRATCH = re.compile(
    r"/(tmp|var|run|dev|proc|etc/ld\.so\.cache|(usr/)?(s?bin|lib(64|exec)?))(/|$)"
)
# Links are followed in there, where they mean what the script meant and reach nothing of the host.
_LAUNCH = """
"$@"
status=$?
cd "$ENGINEKILN_SITE" && find . -type l -exec sh -c '
  copy=$(mktemp -d)/copy && cp -RL "$1" "$copy" && rm "$1" && mv "$copy" "$1" &&
  echo "link ${1#./}" >>"$ENGINEKILN_LOG"' sh {} ';' 2>/dev/null
exit $status
"""
_COMMANDS = {
    "sudo": 'exec "$@"',
    **dict.fromkeys(("pip", "pip3"), 'exec python3 -m pip "$@"'),
    "uv": """case $1 in pip|venv) exec python3 -m "$@" ;; cache|-V|--version) exit ;; esac
echo "network uv $1" >>"$ENGINEKILN_LOG"; echo "uv cannot $1 here" >&2; exit 1""",
    **dict.fromkeys(
        ("apt", "apt-get", "apk", "dnf", "microdnf", "yum"),
        """for word; do case $word in -*) ;; install|add|remove|purge) named=1 ;;
  *) [ -z "$named" ] || printf 'installs %s\\napt %s\\n' "$word" "$word" >>"$ENGINEKILN_LOG" ;;
esac; done""",
    ),
}


class Launch(NamedTuple):
    """Paths in the command, the variables and the folder are as `Container.path` gives them."""

    command: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    folder: str
    site: str
    places: tuple[Place, ...]


class Result(NamedTuple):
    outcome: sandbox.Outcome
    written: list[str]  # The files that it wrote elsewhere than in site-packages.
    log: list[str]  # What the guest code and the launcher had to say.

    @property
    def outside(self) -> list[str]:
        """Those of them that are no scratch files."""
        return [path for path in self.written if not _SCRATCH.match(path) and "/." not in path]

    def logged(self, kind: str) -> list[str]:
        rows = (line.partition(" ") for line in dict.fromkeys(self.log))
        return [text for first, _, text in rows if first == kind]


def programs(paths: list[str]) -> dict[str, File]:
    """What stands for each Python, pip or `activate` that is named by a fixed path."""
    files = {}
    for path in paths:
        if program := _PROGRAM.search(path):
            target = "pip" if "pip" in program[1] else "python3"
            text = f'#!/bin/sh\nexec {KIT}/bin/{target} "$@"\n'
            files[path] = File(b"" if program[1] == "activate" else text.encode(), True)
    return files


class Container:
    def __init__(
        self, folder: Path, source: SourceTree, confinement: sandbox.Confinement | None
    ) -> None:
        self._folder, self._source = folder, source
        self.confinement, self._root = confinement, folder / "root"
        home = sandbox.python_home()
        self._python_home = Path(_HOST_PYTHON) if confinement and home != Path("/usr") else home
        self.site = folder / "site"
        self._equip(folder / "kit")

    def path(self, inside: str) -> str:
        """How the script spells a path of this machine."""
        return inside if self.confinement else f"{self._root}{inside}"

    @property
    def python(self) -> str:
        return self.path(f"{KIT}/bin/python3")

    def add_commands(self, commands: Mapping[str, str]) -> None:
        """Each is shell code, and comes before the host's program of that name."""
        for name, code in commands.items():
            write_file(self._folder / "kit/bin" / name, File(f"#!/bin/sh\n{code}\n".encode(), True))

    def _equip(self, kit: Path) -> None:
        """A virtual environment, and the modules that the script finds there."""
        program = Path(getattr(sys, "_base_executable", sys.executable)).resolve().name
        real = self._python_home / "bin" / program
        self.add_commands(_COMMANDS)
        for name in {"python", "python3", PYTHON, *(f"python3.{n}" for n in range(9, 15))}:
            (kit / "bin" / name).symlink_to(real)
        settings = f"home = {real.parent}\ninclude-system-site-packages = false\n"
        (kit / "pyvenv.cfg").write_text(settings)
        (kit / "lib" / PYTHON).mkdir(parents=True)
        (kit / "lib" / PYTHON / "site-packages").symlink_to(self.path(_SITE))
        bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_GUEST, kit / "guest", ignore=bytecode)
        shutil.copytree(Path(packaging.__file__).parent, kit / "guest/packaging", ignore=bytecode)
        for name, version in required_packages(self._source).items():
            fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            if version:
                write_file(
                    kit / f"guest/{name}-{version}.dist-info/METADATA", File(fields.encode())
                )

    def run(
        self,
        launch: Launch,
        own: Belongings,
        copies: dict[str, str],
        paths: list[str],
        limits: sandbox.Limits,
    ) -> Result:
        """On a new root. `copies` puts its files at fixed paths too; it names all of `paths`."""
        with tempfile.TemporaryDirectory(dir=self._folder) as used:
            self._furnish(launch, own, copies, paths)
            result = self.execute(launch, limits)
            self._root.rename(Path(used, "root"))
        return result

    def execute(self, launch: Launch, limits: sandbox.Limits, mounts: Sequence[str] = ()) -> Result:
        """On the root as it is. `mounts` are more options for bubblewrap."""
        log = self._folder / "log"
        log.write_bytes(b"")
        command = [*self._mount(launch, log, mounts), "sh", "-c", _LAUNCH, "sh", *launch.command]
        before = self._times()
        folder = self._folder if self.confinement else Path(launch.folder)
        variables = self.environment(launch) | dict(launch.variables)
        outcome = sandbox.run(command, folder, variables, limits)
        new = sorted(f"/{name}" for name, _ in self._times() - before)
        return Result(outcome, new, log.read_text(errors="replace").splitlines())

    def _times(self) -> set[tuple[str, int]]:
        return {(name, status.st_mtime_ns) for name, status in entries(self._root).items()}

    def _furnish(
        self, launch: Launch, own: Belongings, copies: dict[str, str], paths: list[str]
    ) -> None:
        for name in FOLDERS:
            (self._root / name).mkdir(parents=True)
        files = {f"{OWN}/{name}": file for name, file in own.files.items()}
        files |= {path: own.files[name] for path, name in copies.items()}
        files |= programs(paths)
        mounted = tuple(f"{place.path}/" for place in launch.places)
        for path, file in files.items():
            if not f"{path}/".startswith(mounted) and not any(
                m.startswith(f"{path}/") for m in mounted
            ):
                # The script may name one path both as a file and as a folder.
                with suppress(FileExistsError, IsADirectoryError, NotADirectoryError):
                    write_file(self._root / path[1:], file)
        if own.in_repository and "rev-parse" in own.text:
            git.create(self._root / OWN[1:] / own.script.partition("/")[0])

    def _mount(self, launch: Launch, log: Path, mounts: Sequence[str]) -> list[str]:
        package = self.site / self._source.engine.package
        shared = {launch.site: self.site, _LOG: log}
        shared |= {p.path: package if p.is_package else self.site for p in launch.places}
        (self._root / _SITE[1:]).parent.mkdir(parents=True, exist_ok=True)
        (self._root / _SITE[1:]).unlink(missing_ok=True)
        os.symlink(self.path(launch.site), self._root / _SITE[1:])
        if not self.confinement:
            for path, real in (shared | {KIT: self._folder / "kit"}).items():
                (self._root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                (self._root / path[1:]).symlink_to(real)
            return []
        options = ["--ro-bind", str(self._folder / "kit"), KIT]
        for name in ("bin", "lib", "lib64"):
            options += [
                "--ro-bind-try",
                str(sandbox.python_home() / name),
                f"{_HOST_PYTHON}/{name}",
            ]
        # `patch -d /` and `git apply` do not follow links, so these are mounts.
        for path, real in sorted(shared.items()):
            options += ["--bind", str(real), path]
        options += [*mounts, "--chdir", launch.folder, "--"]
        return [*self.confinement.command(self._root), *options]

    def environment(self, launch: Launch) -> dict[str, str]:
        kit, source = self.path(KIT), self._source
        variables = {
            "PATH": f"{kit}/bin:/usr/bin:/bin:/usr/sbin:/sbin:{self.path('/usr/local/bin')}",
            "HOME": self.path("/root"),
            "TMPDIR": self.path("/tmp"),
            "LC_ALL": "C.UTF-8",
            "VIRTUAL_ENV": kit,
            "PYTHONPATH": f"{kit}/guest",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "ENGINEKILN_PACKAGE": f"{source.engine.package} {source.wheel.name.version}",
            "ENGINEKILN_REQUIRED": json.dumps(required_packages(source)),
            "ENGINEKILN_SITE": self.path(launch.site),
            "ENGINEKILN_LOG": self.path(_LOG),
        }
        # A Python with a shared library finds it by an absolute path, which the sandbox lacks.
        home = sandbox.python_home()
        is_relocatable = home == Path("/usr") or (home / "conda-meta").exists()
        if not is_relocatable and any(home.glob("lib/libpython3*.so.*")):
            variables["LD_LIBRARY_PATH"] = str(self._python_home / "lib")
        return variables
