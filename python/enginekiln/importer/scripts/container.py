"""Runs a user's patch script in a sandbox, so that `enginekiln import` can record its edits.

Such a script was written for the engine's Docker image, and the sandbox resembles that image. It
has the engine at the paths that the script expects, the script's own files, a Python with stubs for
the engine's requirements, and folders to write to. A path that is a `str` is one inside the
sandbox, and a `Path` is one on the host.
"""

import json
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import packaging

from enginekiln.base import git
from enginekiln.engines.source import File, SourceTree
from enginekiln.importer.paths import MODULES
from enginekiln.importer.scripts import sandbox, trace
from enginekiln.importer.scripts.engine_copy import entries
from enginekiln.importer.scripts.layouts import PYTHON, RUN_FOLDER, EnginePlace
from enginekiln.importer.scripts.sandbox import Confinement, Limits
from enginekiln.importer.scripts.script_inputs import ScriptInputs
from enginekiln.patches.patching import write_file

SCRIPT_FOLDER = f"{RUN_FOLDER}/files"
FOLDERS = ("root", "tmp", "var/tmp", "var/log", "usr/local/bin", "opt")
VENV, _HOST_PYTHON = f"{RUN_FOLDER}/venv", f"{RUN_FOLDER}/python"
_LOG, _SITE = f"{RUN_FOLDER}/log", f"{RUN_FOLDER}/site"
_GUEST = Path(__file__).with_name("guest")
_PROGRAM = re.compile(r"/bin/(python[\d.]*|pip3?|activate)$")
_SCRATCH = re.compile(
    r"/(tmp|var|run|dev|proc|etc/ld\.so\.cache|(usr/)?(s?bin|lib(64|exec)?))(/|$)"
)
# Runs the command, and then replaces each link in site-packages with a copy of its target. That
# happens inside the sandbox, where a link means what the script meant and cannot reach the host.
_WRAPPER = f"""
"$@"
status=$?
[ -e {trace.END} ]
cd "$ENGINEKILN_SITE" && find . -type l -exec sh -c '
  copy=$(mktemp -d)/copy && cp -RL "$1" "$copy" && rm "$1" && mv "$copy" "$1" &&
  echo "link ${{1#./}}" >>"$ENGINEKILN_LOG"' sh {{}} ';' 2>/dev/null
exit $status
"""
_REAL_PYTHON = "python-real"
# By its path, as a script may have changed PYTHONPATH.
_APPLY = f'exec "${{0%/*}}/{_REAL_PYTHON}" -BES "${{0%/*}}/../guest/_appliers.py"'
_RECORD = f'exec "${{0%/*}}/{_REAL_PYTHON}" -BES "${{0%/*}}/../guest/_record.py" "$0" "$@"'
RECORDER = "enginekiln-record"  # Logs its variables.
# The start of any replacement of git. It hands the commands that apply a diff to `_appliers`.
GIT_APPLY = f'case " $* " in *" apply "*|*" am "*) {_APPLY} git "$@" ;; esac\n'
# Logs how a Python script ends, or any other Python code that has written to the engine. Two runs
# of a script count as tries of the same thing if they differ only in options, such as `--check`.
_PYTHON = """export ENGINEKILN_CALL=$$
{real} "$@"
status=$? outcome=worked
[ $status = 0 ] || outcome=failed
case $1 in
  *.py) call=; for word; do case $word in -*) ;; *) call=$call,$word ;; esac; done ;;
  *) grep -qx "edits $$" {log} || exit $status; call=$$ ;;
esac
printf '%s %s python3 %s\\n' $outcome "$call" "${{1:--}}" >>{log}
exit $status"""
# Shell code that replaces these programs. Most only write to the log what they were asked to do.
_COMMANDS = {
    "sudo": 'exec "$@"',
    "patch": f'{_APPLY} patch "$@"',
    "git": GIT_APPLY + 'PATH=/usr/bin:/bin exec git "$@"',
    **dict.fromkeys(("pip", "pip3"), 'exec python3 -m pip "$@"'),
    "uv": 'exec python3 -m pip --as-uv "$@"',
    "uname": '/bin/uname "$@" | sed "s/$(/bin/uname -m)/$ENGINEKILN_CPU/g"',
    "arch": 'echo "$ENGINEKILN_CPU"',
    **dict.fromkeys(
        ("apt", "apt-get", "apk", "dnf", "microdnf", "yum"),
        """kind=
for word; do case $word in -*) ;; install|add) kind=apt ;; remove|purge) kind=drops ;;
  *) [ -z "$kind" ] || printf '%s %s\\n' installs "$word" $kind "$word" >>"$ENGINEKILN_LOG" ;;
esac; done""",
    ),
}


class Invocation(NamedTuple):
    """One command to run. Paths in the first three fields have passed through `Container.path`."""

    command: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    folder: str  # The working folder.
    site: str  # What Python reports as site-packages.
    places: tuple[EnginePlace, ...]  # The other paths at which the engine is mounted.


class Result(NamedTuple):
    """What a command did in the container."""

    code: int | None  # The exit code, or None if the command ran out of time.
    output: str
    written: list[str]  # The files that it wrote outside site-packages.
    log: list[str]  # Lines of `KIND TEXT`. `log` in guest/_stubs.py lists the kinds.
    accesses: Sequence[trace.Access] = ()  # Only if the command was traced.

    @property
    def outside(self) -> list[str]:
        """The written files, except those in temporary, hidden or system folders."""
        return [path for path in self.written if not _SCRATCH.match(path) and "/." not in path]

    def logged(self, kind: str) -> list[str]:
        """Return the text of each distinct line of the log that is of this kind."""
        rows = (line.partition(" ") for line in dict.fromkeys(self.log))
        return [text for first, _, text in rows if first == kind]

    @property
    def failures(self) -> list[str]:
        """The commands that failed to apply a diff or a script, unless another try worked."""
        worked = {text.partition(" ")[0] for text in self.logged("worked")}
        rows = (text.partition(" ") for text in self.logged("failed"))
        return [command for identity, _, command in rows if identity not in worked]


def programs(paths: list[str]) -> dict[str, File]:
    """Return a wrapper for each of the paths that names a Python, a pip or an `activate`."""
    files = {}
    for path in paths:
        if program := _PROGRAM.search(path):
            target = "pip" if "pip" in program[1] else "python3"
            text = f'#!/bin/sh\nexec {VENV}/bin/{target} "$@"\n'
            files[path] = File(b"" if program[1] == "activate" else text.encode(), True)
    return files


class Container:
    """One sandbox, with a copy of the engine. It lives in the host's `folder`."""

    def __init__(
        self,
        folder: Path,
        source: SourceTree,
        cpu: str,
        confinement: Confinement | None,
        limits: Limits,
    ) -> None:
        """`cpu` is the one that the commands are told they run on."""
        self._folder, self._source, self._cpu, self._limits = folder, source, cpu, limits
        self.confinement, self._root = confinement, folder / "root"
        home = sandbox.PYTHON_HOME
        self._python_home = Path(_HOST_PYTHON) if confinement and home != Path("/usr") else home
        self.site = folder / "site"
        self._stubs: dict[str, str] = {}
        self._create_venv(folder / "venv")

    def path(self, inside: str) -> str:
        """Convert a path in the container to the one that the script must use.

        The two differ only if there is no sandbox.
        """
        return inside if self.confinement else f"{self._root}{inside}"

    def add_commands(self, commands: Mapping[str, str]) -> None:
        """Replace programs with shell code, by putting it first on PATH."""
        for name, code in commands.items():
            program = File(f"#!/bin/sh\n{code}\n".encode(), executable=True)
            write_file(self._folder / "venv/bin" / name, program)

    def add_recorders(self, commands: Sequence[Sequence[str]]) -> None:
        """Make these commands only log their arguments and variables, as `RECORDER` does."""
        modules = "|".join(f'*" -m {words[2]} "*' for words in commands if words[1] == "-m")
        programs = [RECORDER, *(words[0] for words in commands if words[1] != "-m")]
        self.add_commands(dict.fromkeys(programs, _RECORD))
        self._add_python(f'case " $* " in {modules}) {_RECORD} ;; esac\n' if modules else "")

    def _add_python(self, first: str = "") -> None:
        """Put Python on PATH under its usual names. The shell code `first` runs before it."""
        names = ("python", "python3", PYTHON, *(f"python3.{n}" for n in range(9, 15)))
        program, log = (shlex.quote(self.path(p)) for p in (f"{VENV}/bin/{_REAL_PYTHON}", _LOG))
        self.add_commands(dict.fromkeys(names, first + _PYTHON.format(real=program, log=log)))

    def add_stubs(self, versions: Mapping[str, str | None]) -> None:
        """Make the modules of these packages import as stubs. An empty version is not known.

        A version of None removes a stub.
        """
        for name, version in dict(versions.items() - self._stubs.items()).items():
            info = self._folder / f"venv/guest/{name.replace('-', '_')}.dist-info"
            shutil.rmtree(info, ignore_errors=True)
            if version is None:
                self._stubs.pop(name, None)
                continue
            self._stubs[name] = version
            if version:
                metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()
                write_file(info / "METADATA", File(metadata))

    def _create_venv(self, venv: Path) -> None:
        """Create the virtual environment, with the modules of `guest/` on its path."""
        real = self._python_home / "bin" / sandbox.PYTHON_PROGRAM.name
        self.add_commands(_COMMANDS)
        (venv / "bin" / _REAL_PYTHON).symlink_to(real)
        self._add_python()
        settings = f"home = {real.parent}\ninclude-system-site-packages = false\n"
        (venv / "pyvenv.cfg").write_text(settings)
        (venv / "lib" / PYTHON).mkdir(parents=True)
        (venv / "lib" / PYTHON / "site-packages").symlink_to(self.path(_SITE))
        bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_GUEST, venv / "guest", ignore=bytecode)
        shutil.copytree(Path(packaging.__file__).parent, venv / "guest/packaging", ignore=bytecode)

    def run(
        self, call: Invocation, inputs: ScriptInputs, copies: dict[str, str], paths: list[str]
    ) -> Result:
        """Run and trace a script on a fresh root folder.

        `paths` are all the absolute paths that the script names. Where one means a file of its
        own, such as `/opt/fix.diff`, `copies` maps that path to the file, and a copy is put there.
        """
        with tempfile.TemporaryDirectory(dir=self._folder) as used:
            self._fill_root(call, inputs, copies, paths)
            result = self.execute(call, is_traced=True)
            # This deletes the root folder, along with the temporary one.
            self._root.rename(Path(used, "root"))
        return result

    def execute(
        self, call: Invocation, mounts: Sequence[str] = (), is_traced: bool = False
    ) -> Result:
        """Run a command on the root folder as it is. `mounts` are more bubblewrap options."""
        log, traced = self._folder / "log", self._folder / "trace"
        log.write_bytes(b"")
        command = [*self._mount(call, log, mounts), "sh", "-c", _WRAPPER, "sh", *call.command]
        command = trace.command(traced, command) if is_traced else command
        before = self._modification_times()
        folder = self._folder if self.confinement else Path(call.folder)
        variables = self.environment(call) | dict(call.variables)
        code, output = sandbox.run(command, folder, variables, self._limits)
        new = sorted(f"/{name}" for name, _ in self._modification_times() - before)
        accesses = trace.read(traced, call.folder) if is_traced else ()
        return Result(code, output, new, log.read_text(errors="replace").splitlines(), accesses)

    def _modification_times(self) -> set[tuple[str, int]]:
        return {(name, status.st_mtime_ns) for name, status in entries(self._root).items()}

    def _fill_root(
        self, call: Invocation, inputs: ScriptInputs, copies: dict[str, str], paths: list[str]
    ) -> None:
        """Create the root folder, with the script's files in it."""
        for name in FOLDERS:
            (self._root / name).mkdir(parents=True)
        files = {f"{SCRIPT_FOLDER}/{name}": file for name, file in inputs.files.items()}
        files |= {path: inputs.files[name] for path, name in copies.items()}
        files |= programs(paths)
        mounted = tuple(f"{place.path}/" for place in call.places)
        for path, file in files.items():
            holds_a_mount = any(mount.startswith(f"{path}/") for mount in mounted)
            if not f"{path}/".startswith(mounted) and not holds_a_mount:
                # The script may name one path both as a file and as a folder.
                with suppress(FileExistsError, IsADirectoryError, NotADirectoryError):
                    write_file(self._root / path[1:], file)
        # Some scripts find their own folder with `git rev-parse --show-toplevel`.
        if inputs.in_repository and "rev-parse" in inputs.text:
            git.create(self._root / SCRIPT_FOLDER[1:] / inputs.script.partition("/")[0])

    def _link(self, path: str, target: Path | str) -> None:
        (link := self._root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def _mount(self, call: Invocation, log: Path, mounts: Sequence[str]) -> list[str]:
        """Return bubblewrap's command line. With no sandbox, make links and return nothing."""
        package = self.site / self._source.engine.package
        shared = {call.site: self.site, _LOG: log}
        shared |= {p.path: package if p.is_package else self.site for p in call.places}
        (self._root / _SITE[1:]).unlink(missing_ok=True)
        self._link(_SITE, self.path(call.site))
        if not self.confinement:
            for path, real in (shared | {VENV: self._folder / "venv"}).items():
                self._link(path, real)
            return []
        options = ["--ro-bind", str(self._folder / "venv"), VENV]
        for name in ("bin", "lib", "lib64"):
            real = sandbox.PYTHON_HOME / name
            options += ["--ro-bind-try", str(real), f"{_HOST_PYTHON}/{name}"]
        # `patch -d /` and `git apply` do not follow links, so these are mounts.
        for path, real in sorted(shared.items()):
            options += ["--bind", str(real), path]
        options += [*mounts, "--chdir", call.folder, "--"]
        return [*self.confinement.command(self._root), *options]

    def environment(self, call: Invocation) -> dict[str, str]:
        """Return the variables that every command in the container gets."""
        venv, source = self.path(VENV), self._source
        variables = {
            "PATH": f"{venv}/bin:/usr/bin:/bin:/usr/sbin:/sbin:{self.path('/usr/local/bin')}",
            "HOME": self.path("/root"),
            "TMPDIR": self.path("/tmp"),
            "LC_ALL": "C.UTF-8",
            "VIRTUAL_ENV": venv,
            "PYTHONPATH": f"{venv}/guest",
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "ENGINEKILN_PACKAGE": f"{source.engine.package} {source.wheel.name.version}",
            "ENGINEKILN_CPU": self._cpu,
            "ENGINEKILN_REQUIRED": json.dumps(self._stubs),
            "ENGINEKILN_MODULES": json.dumps(MODULES),
            "ENGINEKILN_SITE": self.path(call.site),
            "ENGINEKILN_LOG": self.path(_LOG),
        }
        # A Python with a shared library finds it by an absolute path, which the sandbox lacks.
        home = sandbox.PYTHON_HOME
        finds_its_library = home == Path("/usr") or (home / "conda-meta").exists()
        if not finds_its_library and any(home.glob("lib/libpython3*.so.*")):
            variables["LD_LIBRARY_PATH"] = str(self._python_home / "lib")
        return variables
