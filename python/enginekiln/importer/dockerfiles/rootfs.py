"""Simulates the root file system of one build stage, with the engine where its image has it.

The real base image is never pulled. The root starts almost empty, lasts from one instruction to the
next, and has the engine's files mounted into it.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.importer.dockerfiles.base_image import BaseImage, site_of
from enginekiln.importer.dockerfiles.chroot import Chroot, Item
from enginekiln.importer.scripts import container, sandbox
from enginekiln.importer.scripts.container import Container, Invocation, Result
from enginekiln.importer.scripts.layouts import EnginePlace
from enginekiln.importer.scripts.site_packages import SitePackages
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.patches.patching import Files, PatchedTree, write_file

# Every image has these, beside the folders of a script's container.
_FOLDERS = ("etc", "home", "mnt", "srv", "usr/local/lib", "usr/local/share")
_PYTHON_PROGRAMS = ("python", "python3", "python3.12", "pip", "pip3", "activate")
# The Dockerfile's variables that are not passed on, as the programs and locales are the host's.
_NOT_PASSED = re.compile(r"LC_\w+|LANG|LANGUAGE|LD_PRELOAD|PYTHONHOME|TMPDIR|ENGINEKILN_\w+")
_OFFLINE = 'echo "network {0}" >>"$ENGINEKILN_LOG"; echo "{0}: there is no network" >&2; exit 1'
_DOWNLOADERS = ("curl", "wget", "aria2c", "hf", "huggingface-cli", "modelscope", "npm", "conda")
_ADMINISTRATION = (
    *("useradd", "groupadd", "usermod", "adduser", "addgroup", "chown", "chgrp", "ldconfig"),
    *("update-alternatives", "update-ca-certificates", "add-apt-repository", "dpkg-reconfigure"),
    *("locale-gen", "localedef"),
)
# Shell code that replaces these programs, beyond those that a script's container replaces.
_COMMANDS = {
    **{name: _OFFLINE.format(name) for name in _DOWNLOADERS},
    **{name: f'echo "system {name}" >>"$ENGINEKILN_LOG"' for name in _ADMINISTRATION},
    "git": container.GIT_APPLY
    + """option=
for word; do
  case $option in -C|-c) option=; continue ;; esac
  case $word in -*) option=$word ;; *) break ;; esac
done
case $word in
  clone|fetch|pull|submodule|ls-remote|lfs) echo "network git $word" >>"$ENGINEKILN_LOG"
    echo "git $word: there is no network" >&2; exit 1 ;;
  -*|add|commit|config|diff|init|status) ;;
  *) echo "history git $word" >>"$ENGINEKILN_LOG" ;;
esac
PATH=/usr/bin:/bin exec git "$@"
""",
}
# Makes a checkout a repository whose one commit has the engine's files.
_COMMIT = """git init -q && git -c core.compression=0 add . &&
git -c user.name=base -c user.email=base@localhost -c gc.auto=0 commit -qm base"""


class RootFs(Chroot):
    def __init__(
        self, folder: Path, engine: PatchedTree, base: BaseImage, cpu: str, limits: sandbox.Limits
    ) -> None:
        super().__init__(folder / "root")
        self._folder, self._source, self._cpu, self._limits = folder, engine.source, cpu, limits
        self.engine, self.site = engine.source.engine, base.site
        self._container: Container | None = None
        self.packages = SitePackages(engine, folder / "site", bool(base.checkout))
        self.engine_copy = self.packages.engine_copy
        self._seen: dict[str, Files] = {}  # Each package's changes at the last call of `changes`.
        self._places = [EnginePlace(base.site)]
        if base.checkout:
            # A folder such as /app holds other things too, so mount only the package in it.
            is_shared = self.engine.package not in base.checkout
            path = f"{base.checkout}/{self.engine.package}" if is_shared else base.checkout
            self._places.append(EnginePlace(path, is_shared))
        for name in (*container.FOLDERS, *_FOLDERS):
            (self._root / name).mkdir(parents=True)
        for path, target in sandbox.system_links().items():
            os.symlink(target, self._root / path[1:])
            self.make_folder(path)
        for path in (base.folder, *(place.path for place in self._places)):
            Chroot(self._root).make_folder(path)
        paths = [f"{self.prefix}/bin/{name}" for name in _PYTHON_PROGRAMS]
        for path, file in container.programs(paths).items():
            write_file(self.at(path), file)

    @property
    def prefix(self) -> str:
        """The folder of the engine's Python environment."""
        return self.site.rsplit("/", 3)[0]

    def installed_name(self, path: str) -> str | None:
        """Return a path relative to site-packages, or None if the path lies elsewhere."""
        for place in self._places:
            if f"{path}/".startswith(f"{place.path}/"):
                rest = path.removeprefix(place.path)
                return self.engine.package + rest if place.is_package else rest[1:]
        return None

    def other_site(self, path: str) -> str | None:
        """Return the site-packages that a path lies in, if the engine is not there."""
        return site_of(path) if self.installed_name(path) is None else None

    def real(self, path: str) -> Path:
        name = self.installed_name(path)
        return super().real(path) if name is None else self.engine_copy.folder / name

    def tree_path(self, package: str, name: str) -> str:
        """Return the path in a package's tree for a path that is relative to site-packages."""
        return self.packages.copies[package].tree_path(name)

    def changes(self, only: Collection[str] = ()) -> dict[str, Files]:
        """Return each package's files that have changed since the last call.

        `only` names the files in site-packages that were written, if all changes are among them.
        """
        found: dict[str, Files] = {}
        for name, touched in self.packages.touched(only).items():
            engine_copy = self.packages.copies[name]
            now, seen = engine_copy.changes(touched, "it"), self._seen.setdefault(name, {})
            looked_at = map(engine_copy.tree_path, only) if only else seen
            before = {path: seen.pop(path) for path in list(looked_at) if path in seen}
            stock = {path: engine_copy.tree.get(path) for path in now.keys() ^ before.keys()}
            seen |= now
            old = stock | before
            files = {p: file for p, file in sorted((stock | now).items()) if file != old[p]}
            found |= {name: files} if files else {}
        return found

    def open(self, confinement: sandbox.Confinement) -> Container:
        """Return the stage's sandbox, which is set up on first use."""
        if not self._container:
            self._container = Container(
                self._folder, self._source, self._cpu, confinement, self._limits
            )
            self._container.add_commands(_COMMANDS)
        self._container.confinement = confinement
        return self._container

    def make_repository(self, folder: str) -> None:
        """Commit a checkout's files, as upstream's image has them in a git repository."""
        assert self._container
        call = Invocation(("sh", "-c", _COMMIT), (), folder, self.site, tuple(self._places))
        self._container.execute(call)

    def run(
        self,
        command: list[str],
        variables: Mapping[str, str],
        folder: str,
        mounts: Mapping[str, Path],
    ) -> Result:
        """Run and trace a command in the open sandbox. `mounts` maps targets to host paths."""
        assert self._container
        # Mount points are created from outside the sandbox, where a link would lead into the host.
        outer, places = Chroot(self._root), self._places
        for path in (container.VENV, "/usr", "/etc", *(place.path for place in places)):
            if outer.resolve(path) != path:
                raise InputError(f"an earlier step has put a link on the way to {path}. Remove it.")
        self.make_folder(folder)
        call = Invocation((), (self.packages.variable,), folder, self.site, tuple(places))
        base = self._container.environment(call)
        own = {name: value for name, value in variables.items() if not _NOT_PASSED.fullmatch(name)}
        own["PATH"] = f"{container.VENV}/bin:{own.get('PATH', '')}:{USUAL_PATH}"
        for name in {"PYTHONPATH", "LD_LIBRARY_PATH"} & own.keys() & base.keys():
            own[name] = f"{base[name]}:{own[name]}"
        # Set the variables inside the sandbox, as bubblewrap itself would obey some of them.
        words = ("env", "--", *(f"{name}={value}" for name, value in own.items()), *command)
        with self._mounted(mounts) as options:
            return self._container.execute(call._replace(command=words), options, is_traced=True)

    @contextmanager
    def _mounted(self, mounts: Mapping[str, Path]) -> Iterator[list[str]]:
        """Yield bubblewrap's options for the mounts, and remove their mount points afterwards."""
        options, made = [], []
        for target, real in mounts.items():
            path = self.resolve(target)
            if not os.path.lexists(self.real(path)):
                made.append(path)
                self.put(Item(path, real))
            options += ["--bind", str(real), path]
        yield options
        for path in reversed(made):
            real = self.at(posixpath.dirname(path)) / posixpath.basename(path)
            with suppress(OSError):  # The step has moved it.
                real.rmdir() if real.is_dir() else real.unlink()
