"""What stands for a stage's image: a root that lasts, with the engine where its steps expect it."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines.source import File
from enginekiln.importer.dockerfiles.volume import Item, Volume
from enginekiln.importer.scripts import sandbox
from enginekiln.importer.scripts.container import (
    FOLDERS,
    KIT,
    Container,
    Launch,
    Result,
    programs,
)
from enginekiln.importer.scripts.expectations import OURS, Place, installation
from enginekiln.importer.scripts.stage import Stage
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.patches.patching import Files, PatchedTree, write_file

_USUAL_SITE = "/usr/local/lib/python3.12/dist-packages"
_SITE = re.compile(r".*?/lib(64)?/python[\d.]*/(site|dist)-packages(?=/|$)")
# The host's programs and locales are not the image's.
_NOT_PASSED = re.compile(r"LC_\w+|LANG|LANGUAGE|LD_PRELOAD|PYTHONHOME|TMPDIR|ENGINEKILN_\w+")
_OFFLINE = 'echo "network {0}" >>"$ENGINEKILN_LOG"; echo "{0}: there is no network" >&2; exit 1'
_DOWNLOADERS = ("curl", "wget", "aria2c", "hf", "huggingface-cli", "modelscope", "npm", "conda")
_ADMINISTRATION = (
    *("useradd", "groupadd", "usermod", "adduser", "addgroup", "chown", "chgrp", "ldconfig"),
    *("update-alternatives", "update-ca-certificates", "add-apt-repository", "dpkg-reconfigure"),
    *("locale-gen", "localedef"),
)
_COMMANDS = {
    **{name: _OFFLINE.format(name) for name in _DOWNLOADERS},
    **{name: f'echo "system {name}" >>"$ENGINEKILN_LOG"' for name in _ADMINISTRATION},
    "tree": 'for word; do case $word in -*) ;; *) find "$word" ;; esac; done',
    "git": """PATH=${PATH#*:} git "$@" && exit
status=$?
for word; do case $word in clone|fetch|pull|submodule|ls-remote)
  echo "network git $word" >>"$ENGINEKILN_LOG" ;; esac; done
exit $status""",
}


class Machine(Volume):
    def __init__(self, folder: Path, engine: PatchedTree, site: str | None) -> None:
        super().__init__(folder / "root")
        self._folder, self._source = folder, engine.source
        self.engine = engine.source.engine
        self._container: Container | None = None
        self.stage = Stage(engine, folder / "site")
        self._trees, self._stages = {self.engine.name: engine}, {self.engine.name: self.stage}
        self._seen: dict[str, Files] = {}
        self._place = Place(site or _USUAL_SITE)
        self._others = {Place(path) for path in self.engine.image_paths[:1] if not site}
        for name in FOLDERS:
            (self._root / name).mkdir(parents=True)
        for path, target in sandbox.system_links().items():
            os.symlink(target, self._root / path[1:])
            self.make_folder(path)
        for place in self._places:
            (self._root / place.path[1:]).mkdir(parents=True, exist_ok=True)

    @property
    def _places(self) -> list[Place]:
        return [self._place, *sorted(self._others)]

    @property
    def site(self) -> str:
        return next((place.path for place in self._places if not place.is_package), _USUAL_SITE)

    @property
    def package(self) -> str:
        return f"{self.site}/{self.engine.package}"

    def is_checkout(self, folder: str) -> bool:
        """Whether upstream's image has the engine's repository there."""
        return folder in map(posixpath.dirname, self.engine.image_paths)

    def installed_name(self, path: str) -> str | None:
        """A path's name below site-packages, if it is there."""
        for place in self._places:
            if f"{path}/".startswith(f"{place.path}/"):
                rest = path.removeprefix(place.path)
                return self.engine.package + rest if place.is_package else rest[1:]
        site = _SITE.match(path)
        return path[site.end() + 1 :] if site else None

    def real(self, path: str) -> Path:
        name = self.installed_name(path)
        return super().real(path) if name is None else self.stage.folder / name

    def has(self, name: str) -> bool:
        return name in self._trees

    def install(self, name: str, tree: PatchedTree) -> None:
        """A companion, beside the engine."""
        if not self.has(name):
            self._trees[name], self._stages[name] = tree, Stage(tree, self.stage.folder)

    def expect(self, paths: list[str]) -> None:
        """An image holds the engine once, so it moves only if a step names other places alone."""
        own = {name for name in self.stage.paths if name.startswith(f"{self.engine.package}/")}
        found = (installation(self.engine, p, own) for p in paths if not p.startswith("/tmp/"))
        places = [place for place in found if place and self._is_vacant(place)]
        self._others |= {p for p in places if p.path in self.engine.image_paths}
        places = [place for place in places if place not in self._others]
        if places and self._place not in places:
            self.move_to(places[0])
        for path, file in programs(paths).items():
            if self.installed_name(path) is None and not os.path.lexists(self.at(path)):
                write_file(self.at(path), file)

    def _is_vacant(self, place: Place) -> bool:
        """Otherwise the path is that of the Dockerfile's own copies of the engine's files."""
        return self.installed_name(place.path) in ("", self.engine.package) or not (
            self.matches(f"{place.path}/*") or self.installed_name(place.path)
        )

    def move_to(self, place: Place) -> None:
        if not _SITE.match(self._place.path):
            self._others.add(self._place)
        self._place = place
        Volume(self._root).make_folder(place.path)

    def changes(self) -> dict[str, Files]:
        """What has happened to each package's files since this was last asked."""
        stages = list(self._stages.items())
        owners = {n.partition("/")[0]: name for name, stage in stages[::-1] for n in stage.paths}
        found: dict[str, Files] = {}
        for name, stage in stages:
            touched = {
                path: status
                for path, status in stage.touched().items()
                if owners.get(path.partition("/")[0], self.engine.name) == name
            }
            now, before = stage.changes(touched, "it"), self._seen.get(name, {})
            stock = {path: self._trees[name].get(path) for path in {*now, *before}}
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
        if not self._container:
            self._container = Container(self._folder, self._source, confinement)
            self._container.add_commands(_COMMANDS)
        self._container.confinement = confinement
        # The folders that are made for mounts are made from outside, where a link means the host.
        outer, places = Volume(self._root), self._places
        for path in (f"{OURS}/kit", "/usr", "/etc", *(place.path for place in places)):
            if outer.resolve(path) != path:
                raise InputError(f"an earlier step has put a link on the way to {path}. Remove it.")
        self.make_folder(folder)
        packages = [self._trees[name].source.engine.package for name in self._stages][1:]
        ours = (("ENGINEKILN_COMPANIONS", " ".join(packages)),)
        launch = Launch((), ours, folder, self.site, tuple(places))
        base = self._container.environment(launch)
        own = {name: value for name, value in variables.items() if not _NOT_PASSED.fullmatch(name)}
        own["PATH"] = f"{KIT}/bin:{own.get('PATH', '')}:{USUAL_PATH}"
        for name in {"PYTHONPATH", "LD_LIBRARY_PATH"} & own.keys() & base.keys():
            own[name] = f"{base[name]}:{own[name]}"
        # They are set inside, as bubblewrap itself would obey some.
        words = ("env", "--", *(f"{name}={value}" for name, value in own.items()), *command)
        with self._mounted(mounts) as options:
            return self._container.execute(launch._replace(command=words), limits, options)

    @contextmanager
    def _mounted(self, mounts: Mapping[str, Path]) -> Iterator[list[str]]:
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

    def write(self, name: str, file: File) -> Path:
        """A file of our own, outside the root."""
        write_file(path := self._folder / "own" / name, file)
        return path
