"""Makes an environment hold a set of wheels, and writes only what differs from what it has.

A package that we built before is updated file by file, and uv installs any other whole. The
environment's record lists every file in question first, so that the next install can clear up after
one that was killed.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.locking import exclusive_folder
from enginekiln.base.reporting import say, warn
from enginekiln.engines import ENGINES
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.serving import site_files
from enginekiln.serving.environment import Environment
from enginekiln.serving.whole_installs import install_copies, install_shared
from enginekiln.steps.bundle_folder import REQUIREMENTS
from enginekiln.wheels import manifest
from enginekiln.wheels.install_record import Held, InstallRecord
from enginekiln.wheels.wheel import Wheel

_OVERWRITTEN = "overwritten"  # The environment's folder for edited files that an install replaced.


class Wanted(NamedTuple):
    """A wheel that an environment must hold."""

    pin: Pin  # It has no hash if the wheel is yet to be built.
    key: str  # Changes whenever the wheel's contents can.
    is_built: bool  # False for one that is installed just as its lock pins it.


class Contents(NamedTuple):
    """All that an environment must hold."""

    python: str  # Such as 3.12.
    wheels: Sequence[Wanted]
    # Builds or downloads wheels, and returns their paths. It gets only those that are needed.
    get: Callable[[Sequence[Wanted]], list[Path]]
    spec: str = ""  # These two go into the environment's record.
    build: str = ""


class Changes(NamedTuple):
    """What an install did."""

    installed: list[str]  # The packages that were installed whole.
    updated: list[str]  # The packages that were updated in place.
    written: list[str]  # The files that those updates wrote.
    removed: list[str]  # The packages that the build no longer has.

    def __str__(self) -> str:
        def some(names: list[str], kind: str) -> str:
            return ", ".join(names) if len(names) < 4 else f"{len(names)} {kind}"

        count = f"{len(self.written)} file{'s' * (len(self.written) != 1)}"
        parts = [
            f"installed {some(self.installed, 'packages')}" * bool(self.installed),
            f"wrote {count} of {some(self.updated, 'packages')}" * bool(self.updated),
            f"removed {some(self.removed, 'packages')}" * bool(self.removed),
        ]
        return "; ".join(filter(None, parts)) or "nothing had to change"


def bundle_contents(bundle: Path) -> Contents:
    """Describe what a bundle's folder holds."""
    text = (bundle / REQUIREMENTS).read_text()
    hashes = {
        (name, version): sha256
        for name, version, sha256 in re.findall(r"(?m)^([\w.-]+)==(\S+) --hash=sha256:(\w+)", text)
    }
    found = {(p.name, p.version): p for p in map(Pin.of_wheel, _wheel_names(bundle))}
    python = re.search(r"CPython (3\.\d+)", text)
    if not python or not hashes.keys() <= found.keys():
        raise InputError(f"{bundle} is no whole bundle. Write it with `enginekiln bundle`.")
    wheels = [
        Wanted(found[key]._replace(sha256=sha256), sha256, is_built=key[0] in ENGINES)
        for key, sha256 in hashes.items()
    ]
    return Contents(python[1], wheels, lambda some: [bundle / each.pin.file for each in some])


def _wheel_names(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*-*-*.whl")]


def install_bundle(bundle: Path, folder: Path, tools: Path | None = None) -> Environment:
    """Make a folder an environment that holds a bundle.

    It gets the Python and compilers in `tools`, which is `pinned_tools()`, or else this Python.
    """
    environment = Environment(folder.absolute(), tools)
    install(bundle_contents(bundle.absolute()), environment)
    return environment


def install(
    contents: Contents, environment: Environment, before_changing: Callable[[], object] = bool
) -> Changes:
    """Make an environment hold `contents`, and create it if need be.

    `before_changing` is called once all is built, just before the first file changes, if any does.
    """
    with exclusive_folder(environment.folder):
        if not os.listdir(environment.folder):  # So that a build that fails leaves no folder.
            contents.get(contents.wheels)
        environment.set_up(contents.python)
        return _Install(contents, environment).run(before_changing)


def _dist_infos(site: Path) -> dict[str, str]:
    """Return the name of each installed package's metadata folder."""
    found = (name for name in os.listdir(site) if name.endswith((".dist-info", ".egg-info")))
    return {canonical_name(re.split(r"-|\.egg-info", name)[0]): name for name in found}


class _Install:
    """One run of `install`, on an environment that exists and is locked."""

    def __init__(self, contents: Contents, environment: Environment) -> None:
        self.contents, self.environment, self.site = contents, environment, environment.site
        self.record = InstallRecord.read(environment.folder)
        self.wanted = {wheel.pin.name: wheel for wheel in contents.wheels}
        self.present = _dist_infos(self.site)

    def run(self, before_changing: Callable[[], object]) -> Changes:
        self._require_own_engines()
        record, changes = self.record, Changes([], [], [], [])
        stale = [wheel for name, wheel in self.wanted.items() if not self._is_current(name)]
        changes.removed.extend(sorted({*record.packages, *record.unfinished} - self.wanted.keys()))
        if stale or changes.removed:
            paths = dict(zip(stale, self.contents.get(stale), strict=True))
            before_changing()
            self._change(paths, changes)
        self.present = _dist_infos(self.site)
        touched = {*changes.installed, *changes.updated}
        packages = {
            name: record.packages[name]
            if name in record.packages and name not in touched
            else Held(wheel.key, self.present[name], self._status(name))
            for name, wheel in self.wanted.items()
        }
        final = InstallRecord(packages, {}, self.contents.spec, self.contents.build)
        if final != record:
            final.write(self.environment.folder)
        return changes

    def _files(self, name: str) -> list[str]:
        is_present = name in self.present
        return list(site_files.read_record(self.site, self.present[name])) if is_present else []

    def _status(self, name: str) -> str:
        return site_files.status(self.site, self._files(name))

    def _is_ours(self, name: str) -> bool:
        """Say whether we installed or built what the environment has under this name."""
        held, dist_info = self.record.packages.get(name), self.present[name]
        is_held = bool(held and held.dist_info == dist_info)
        return is_held or (self.site / dist_info / manifest.FILE).exists()

    def _require_own_engines(self) -> None:
        """Refuse to replace or to join an engine that the user installed in another way."""
        engines = (name for name, engine in ENGINES.items() if engine.serves)
        for name in (n for n in engines if n in self.present and n not in self.record.unfinished):
            is_known = name in self.wanted or name in self.record.packages
            if not (self._is_ours(name) and is_known):
                folder = self.environment.folder
                raise InputError(
                    f"{folder} has a {name} that enginekiln did not install. Name a new folder, or "
                    f"remove it with `{folder}/bin/python -m pip uninstall {name}`. To keep its "
                    f"edits, use it as a base: `enginekiln pin NAME env:{folder}`."
                )

    def _is_current(self, name: str) -> bool:
        wheel, held = self.wanted[name], self.record.packages.get(name)
        if name in self.record.unfinished or name not in self.present:
            return False
        if not held:  # As pip does, trust the version of a package that was there before us.
            version = self.present[name].removesuffix(".dist-info").partition("-")[2]
            return not wheel.is_built and version == wheel.pin.version
        if (held.key, held.dist_info) != (wheel.key, self.present[name]):
            return False
        # A look at every file of a runtime would take a good part of the time of an edit.
        is_watched = wheel.is_built or self.environment.is_shared
        return not is_watched or held.status == self._status(name)

    def _edited_files(self, name: str) -> list[str]:
        """List the files that were changed by hand, and keep a copy of each."""
        held = self.record.packages.get(name)
        if name in self.record.unfinished or name not in self.present or not self._is_ours(name):
            return []
        if held and held.status == self._status(name):
            return []
        edited = site_files.edited(self.site, site_files.read_record(self.site, self.present[name]))
        for path in (p for p in edited if (self.site / p).is_file() and not p.startswith("../")):
            (copy := self.environment.folder / _OVERWRITTEN / path).parent.mkdir(0o777, True, True)
            shutil.copyfile(self.site / path, copy)
            warn(f"{self.site / path} was edited there, and is replaced. The edit is in {copy}")
        return edited

    def _change(self, paths: Mapping[Wanted, Path], changes: Changes) -> None:
        site, unfinished = self.site, dict(self.record.unfinished)
        with ExitStack() as stack:
            wheels = {want.pin.name: stack.enter_context(Wheel(p)) for want, p in paths.items()}
            edited = {name: self._edited_files(name) for name in wheels}
            for name in (*wheels, *changes.removed):
                new = wheels[name].names if name in wheels else []
                unfinished[name] = [*{*unfinished.get(name, ()), *self._files(name), *new}]
            self._announce(unfinished)
            for name, wheel in wheels.items():
                if (written := self._update(name, wheel, edited[name])) is None:
                    changes.installed.append(name)
                else:
                    changes.updated.append(name)
                    changes.written.extend(written)
        site_files.compile_bytecode(self.environment, changes.written)
        if gone := [*changes.installed, *changes.removed]:
            # Packages can share a file, so those that may lose one are installed again too.
            others = self._sharers({path for name in gone for path in unfinished[name]}, gone)
            unfinished |= {wheel.pin.name: self._files(wheel.pin.name) for wheel in others}
            paths = {**paths, **dict(zip(others, self.contents.get(others), strict=True))}
            self._announce(unfinished)
            changes.installed.extend(wheel.pin.name for wheel in others)
            for name in (*changes.installed, *changes.removed):
                site_files.remove(site, unfinished[name])
                if name in self.present and (site / self.present[name]).is_dir():
                    shutil.rmtree(site / self.present[name])
            self._install_whole({w: p for w, p in paths.items() if w.pin.name in changes.installed})

    def _announce(self, unfinished: Mapping[str, list[str]]) -> None:
        """Record the files that are about to change."""
        record = self.record._replace(unfinished=unfinished, spec=self.contents.spec)
        record.write(self.environment.folder)

    def _update(self, name: str, wheel: Wheel, edited: list[str]) -> list[str] | None:
        """Update a package in place and return the files written, or return None if we cannot."""
        is_whole = name in self.present and name not in self.record.unfinished
        if not (is_whole and self.wanted[name].is_built and self._is_ours(name)):
            return None
        old = site_files.read_record(self.site, dist_info := self.present[name])
        if any(p.startswith("../") for p in edited) or not (
            old and site_files.can_update(wheel, dist_info, old)
        ):
            return None
        return site_files.update(self.site, wheel, dist_info, old, set(edited))

    def _sharers(self, paths: set[str], changing: list[str]) -> list[Wanted]:
        """List the wanted packages that have one of these files, or a file of one that does."""
        self.present = _dist_infos(self.site)
        files = {name: set(self._files(name)) for name in self.wanted if name not in changing}
        found = []
        while name := next((name for name in files if files[name] & paths), None):
            paths = paths | files.pop(name)
            found.append(self.wanted[name])
        return found

    def _install_whole(self, paths: Mapping[Wanted, Path]) -> None:
        environment = self.environment
        if len(paths) > 1:
            say(f"Installing {len(paths)} packages into {environment.folder}")
        shared = {w.pin: p for w, p in paths.items() if environment.is_shared and not w.is_built}
        install_shared(environment, shared)
        install_copies(environment, {w.pin: p for w, p in paths.items() if w.pin not in shared})
