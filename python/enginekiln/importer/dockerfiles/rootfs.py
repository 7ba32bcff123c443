"""Simulates the root file system of one build stage, with the engine where its steps expect it.

The real base image is never pulled. The root starts almost empty, lasts from one instruction to the
next, and has the engine's files mounted into it.
"""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.importer.dockerfiles.chroot import Chroot, Item
from enginekiln.importer.scripts import container, sandbox
from enginekiln.importer.scripts.container import Container, Invocation, Result
from enginekiln.importer.scripts.engine_copy import EngineCopy
from enginekiln.importer.scripts.layouts import EnginePlace, engine_place
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.patches.patching import Files, PatchedTree, write_file

_USUAL_SITE = "/usr/local/lib/python3.12/dist-packages"
_SITE = re.compile(r".*?/lib(64)?/python[\d.]*/(site|dist)-packages(?=/|$)")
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
    "tree": 'for word; do case $word in -*) ;; *) find "$word" ;; esac; done',
    "git": container.GIT_APPLY
    + """PATH=${PATH#*:} git "$@" && exit
status=$?
for word; do case $word in clone|fetch|pull|submodule|ls-remote)
  echo "network git $word" >>"$ENGINEKILN_LOG" ;; esac; done
exit $status""",
}


class RootFs(Chroot):
    def __init__(
        self, folder: Path, engine: PatchedTree, site: str | None, stubs: Mapping[str, str]
    ) -> None:
        super().__init__(folder / "root")
        self._folder, self._source, self._stubs = folder, engine.source, stubs
        self.engine = engine.source.engine
        self._container: Container | None = None
        self.engine_copy = EngineCopy(engine, folder / "site")
        self._copies = {self.engine.name: self.engine_copy}  # The engine, then its companions.
        self._seen: dict[str, Files] = {}  # Each package's changes at the last call of `changes`.
        # The engine is mounted at one main place, and at others that upstream's image also has.
        self._main_place = EnginePlace(site or _USUAL_SITE)
        self._other_places = {EnginePlace(path) for path in self.engine.image_paths[:1] if not site}
        for name in container.FOLDERS:
            (self._root / name).mkdir(parents=True)
        for path, target in sandbox.system_links().items():
            os.symlink(target, self._root / path[1:])
            self.make_folder(path)
        for place in self._places:
            (self._root / place.path[1:]).mkdir(parents=True, exist_ok=True)

    @property
    def _places(self) -> list[EnginePlace]:
        return [self._main_place, *sorted(self._other_places)]

    @property
    def site(self) -> str:
        """The path of site-packages in the image."""
        return next((place.path for place in self._places if not place.is_package), _USUAL_SITE)

    @property
    def package(self) -> str:
        """The path of the engine's package in the image."""
        return f"{self.site}/{self.engine.package}"

    def is_checkout(self, folder: str) -> bool:
        """Say whether upstream's image has the engine's repository in this folder."""
        return folder in map(posixpath.dirname, self.engine.image_paths)

    def installed_name(self, path: str) -> str | None:
        """Return a path relative to site-packages, or None if the path lies elsewhere."""
        for place in self._places:
            if f"{path}/".startswith(f"{place.path}/"):
                rest = path.removeprefix(place.path)
                return self.engine.package + rest if place.is_package else rest[1:]
        site = _SITE.match(path)
        return path[site.end() + 1 :] if site else None

    def real(self, path: str) -> Path:
        name = self.installed_name(path)
        return super().real(path) if name is None else self.engine_copy.folder / name

    def has(self, name: str) -> bool:
        """Say whether a package's real files are installed, and not only a stub."""
        return name in self._copies

    def install(self, name: str, tree: PatchedTree) -> None:
        """Unpack a companion beside the engine."""
        if not self.has(name):
            self._copies[name] = EngineCopy(tree, self.engine_copy.folder)

    def expect(self, paths: list[str]) -> None:
        """Prepare for a step that names these paths.

        An image holds the engine once, so the engine moves only if the step does not name its
        current place. Each Python or pip that the step names gets a wrapper.
        """
        prefix = f"{self.engine.package}/"
        own = {name for name in self.engine_copy.paths if name.startswith(prefix)}
        found = (engine_place(self.engine, p, own) for p in paths if not p.startswith("/tmp/"))
        places = [place for place in found if place and self._is_vacant(place)]
        self._other_places |= {p for p in places if p.path in self.engine.image_paths}
        places = [place for place in places if place not in self._other_places]
        if places and self._main_place not in places:
            self.move_to(places[0])
        for path, file in container.programs(paths).items():
            if self.installed_name(path) is None and not os.path.lexists(self.at(path)):
                write_file(self.at(path), file)

    def _is_vacant(self, place: EnginePlace) -> bool:
        """Say whether the engine can move there. The Dockerfile's own files may be in the way."""
        return self.installed_name(place.path) in ("", self.engine.package) or not (
            self.matches(f"{place.path}/*") or self.installed_name(place.path)
        )

    def move_to(self, place: EnginePlace) -> None:
        """Make `place` the main place of the engine."""
        if not _SITE.match(self._main_place.path):
            self._other_places.add(self._main_place)
        self._main_place = place
        Chroot(self._root).make_folder(place.path)

    def changes(self) -> dict[str, Files]:
        """Return each package's files that have changed since the last call."""
        # Each top-level file or folder of site-packages belongs to the first package that has it.
        copies = reversed(self._copies.items())
        owners = {path.partition("/")[0]: name for name, copy in copies for path in copy.paths}
        found: dict[str, Files] = {}
        for name, engine_copy in self._copies.items():
            touched = {
                path: status
                for path, status in engine_copy.touched().items()
                if owners.get(path.partition("/")[0], self.engine.name) == name
            }
            now, before = engine_copy.changes(touched, "it"), self._seen.get(name, {})
            stock = {path: engine_copy.tree.get(path) for path in {*now, *before}}
            self._seen[name], old = now, stock | before
            files = {p: file for p, file in sorted((stock | now).items()) if file != old[p]}
            found |= {name: files} if files else {}
        return found

    def run(
        self,
        command: list[str],
        variables: Mapping[str, str],
        folder: str,
        mounts: Mapping[str, Path],
        confinement: sandbox.Confinement,
        limits: sandbox.Limits,
    ) -> Result:
        """Run a RUN instruction's command in the sandbox. `mounts` maps targets to host paths."""
        if not self._container:
            self._container = Container(self._folder, self._source, confinement, limits)
            self._container.add_commands(_COMMANDS)
            self._container.add_stubs(self._stubs)
        self._container.confinement = confinement
        # Mount points are created from outside the sandbox, where a link would lead into the host.
        outer, places = Chroot(self._root), self._places
        for path in (container.VENV, "/usr", "/etc", *(place.path for place in places)):
            if outer.resolve(path) != path:
                raise InputError(f"an earlier step has put a link on the way to {path}. Remove it.")
        self.make_folder(folder)
        packages = [copy.tree.source.engine.package for copy in self._copies.values()][1:]
        ours = (("ENGINEKILN_COMPANIONS", " ".join(packages)),)
        call = Invocation((), ours, folder, self.site, tuple(places))
        base = self._container.environment(call)
        own = {name: value for name, value in variables.items() if not _NOT_PASSED.fullmatch(name)}
        own["PATH"] = f"{container.VENV}/bin:{own.get('PATH', '')}:{USUAL_PATH}"
        for name in {"PYTHONPATH", "LD_LIBRARY_PATH"} & own.keys() & base.keys():
            own[name] = f"{base[name]}:{own[name]}"
        # Set the variables inside the sandbox, as bubblewrap itself would obey some of them.
        words = ("env", "--", *(f"{name}={value}" for name, value in own.items()), *command)
        with self._mounted(mounts) as options:
            return self._container.execute(call._replace(command=words), options)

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
