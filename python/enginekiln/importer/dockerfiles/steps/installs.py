"""Turns what pip was asked into wishes for a lane's lock."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from enginekiln.base.errors import InputError
from enginekiln.engines import package_name
from enginekiln.engines.source import SourceTree
from enginekiln.importer.dockerfiles.machine import Machine
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.volume import joined
from enginekiln.importer.scripts.container import Result
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.specs import Spec
from enginekiln.patches.requirements import applies, needs_of

_ABSENT = "the lock is left with no {}"
_INSTALLERS = ("pip", "uv")
_UPGRADES = {"-U", "--upgrade", "-P", "--upgrade-package"}
_REINSTALLS = {
    "--force-reinstall",
    "--reinstall",
    "--reinstall-package",
    "-I",
    "--ignore-installed",
}
_ELSEWHERE = {"-t", "--target", "--prefix", "--root"}
_BOUNDS = {"-c", "--constraint", "--constraints", "--override", "--overrides"}
_INDEX = re.compile(
    r"-i|-f|--(extra-|default-)?index(-url)?|--find-links|\w+(?<!NO)_(URL|INDEX|LINKS)"
)


class Installs:
    def __init__(
        self, spec: Spec, source: SourceTree, wheels: Mapping[str, Path], force: bool
    ) -> None:
        """`wheels` are those of the context, by their names."""
        self._spec, self._source, self._wheels, self._force = spec, source, wheels, force
        self._needs = {package_name(need.name): need for need in needs_of(source.wheel)}
        self._locked = {pin.name: pin.version for pin in spec.lane.runtime} if spec.lane else {}
        # As `pin --with` takes each, or None to remove it.
        self.wishes: dict[str, str | None] = {}
        self.lines: dict[str, int] = {}
        self.unwanted: dict[str, Entry] = {}  # Removed, but not in the lock as it was.
        self.renewed: set[str] = set()  # Those that the last step put back to their stock files.

    def read(self, result: Result, machine: Machine, entry: Entry) -> None:
        self.renewed = set()
        rows = (json.loads(line[4:]) for line in result.log if line.startswith("pip "))
        for command, all_wanted, options, folder in rows:
            if "--dry-run" in options:
                continue
            if options.keys() & _BOUNDS:
                entry.leave("its constraints, which go under `constraints` in the lane's lock")
            for wanted in all_wanted:
                if command == "uninstall":
                    self._remove(package_name(re.split(r"[^\w.-]", wanted)[0]), entry)
                elif need := _requirement(wanted):
                    self._add(need, options, entry)
                else:
                    self._add_file(wanted, joined(folder, wanted.partition("[")[0]), machine, entry)

    def adopt(self, other: "Installs", entry: Entry) -> None:
        """Another stage's, whose whole environment the entry copies."""
        for name, wish in other.wishes.items():
            self._wish(name, wish, entry)

    def remove_from(self, lock: Lane) -> None:
        """What another of its wishes has brought in, and a later line removes."""
        for name, entry in list(self.unwanted.items()):
            if lock.pin_of(name):
                entry.remarks.remove(_ABSENT.format(name))
                self._wish(name, None, entry)

    def _wish(self, name: str, wish: str | None, entry: Entry) -> None:
        if name in self._locked and name not in self.wishes and wish is not None:
            is_same = wish.endswith(f"=={self._locked[name]}")
        else:
            is_same = wish == self.wishes.get(name, "")
        self.renewed |= set() if is_same else {name}
        self.wishes[name], self.lines[name] = wish, entry.line
        entry.packages[name] = wish
        self.unwanted.pop(name, None)

    def _remove(self, name: str, entry: Entry) -> None:
        if name == self._source.engine.name:
            self.renewed.add(name)
            entry.explain(f"SPEC stands for {name}")
        elif self._spec.lane and name not in self._locked:
            entry.explain(_ABSENT.format(name))
            self.wishes.pop(name, None)
            self.unwanted[name] = entry
        else:
            self._wish(name, None, entry)

    def _add(self, need: Requirement, options: Mapping[str, str], entry: Entry) -> None:
        name, target = package_name(need.name), self._spec.target
        if not applies(need, target.python, target.cpu):
            entry.explain(f"{name} is for another platform")
            return
        need.marker, is_forced = None, bool(options.keys() & _REINSTALLS)
        self.renewed |= {name} if is_forced else set()
        is_free = is_forced or bool(options.keys() & _UPGRADES)
        if name == self._source.engine.name:
            self._add_engine(need, is_free, entry)
        elif name in _INSTALLERS:
            entry.explain(f"{name} only installs")
        elif options.keys() & _ELSEWHERE:
            entry.leave(f"{need}, which it installs outside the environment")
        elif not is_free and not need.extras and self._is_met(name, need.specifier):
            entry.explain(f"the runtime has {name}")
        elif indexes := [v for k, v in options.items() if _INDEX.fullmatch(k) and self._is_new(v)]:
            entry.leave(f"{need} from {indexes[0]}, which needs `enginekiln pin --index`")
        else:
            self._wish(name, str(self._merged(name, need, is_free)), entry)
            if "--no-deps" in options:
                entry.explain("a lock takes each package's requirements too, despite --no-deps")

    def _is_new(self, index: str) -> bool:
        return index.rstrip("/") not in (known.rstrip("/") for known in self._spec.indexes)

    def _is_met(self, name: str, asked: SpecifierSet) -> bool:
        """Then pip does nothing, and a wish would set the engine's own requirement aside."""
        if name in self.wishes:
            return self.wishes[name] is not None and not asked
        if name in self._locked:
            is_exact = any(one.operator in ("==", "===") for one in asked)
            return not is_exact and asked.contains(self._locked[name], prereleases=True)
        return not self._spec.lane and name in self._needs and not asked

    def _merged(self, name: str, need: Requirement, is_free: bool) -> Requirement:
        """Extras add up, and a version stays as long as it fits."""
        earlier = _requirement(self.wishes.get(name) or "")
        need.extras |= earlier.extras if earlier else set()
        if is_free or any(one.operator in ("==", "===") for one in need.specifier):
            return need
        if earlier:
            need.specifier = need.specifier or earlier.specifier
        elif name in self._locked and need.specifier.contains(self._locked[name], prereleases=True):
            need.specifier = SpecifierSet(f"=={self._locked[name]}")
        elif name in self._needs:
            need.specifier = need.specifier or self._needs[name].specifier
        return need

    def _add_engine(self, need: Requirement, is_free: bool, entry: Entry) -> None:
        version = Version(self._source.wheel.name.version)
        is_exact = str(need.specifier).startswith("==")
        if not need.specifier.contains(version, prereleases=True) or (is_free and not is_exact):
            self._refuse(str(need), entry)
        entry.explain(f"SPEC stands for {need.name}")
        for other in self._needs_of_extras(need.extras):
            self._add(other, {}, entry)

    def _needs_of_extras(self, extras: set[str]) -> Iterator[Requirement]:
        python, cpu = self._spec.target.python, self._spec.target.cpu
        for need in map(Requirement, self._source.wheel.header_values("METADATA", "Requires-Dist")):
            is_asked = any(applies(need, python, cpu, extra) for extra in extras)
            if is_asked and not applies(need, python, cpu) and not need.url:
                need.marker = None
                if package_name(need.name) != self._source.engine.name:
                    yield need

    def _add_file(self, wanted: str, path: str, machine: Machine, entry: Entry) -> None:
        """A wheel, an archive, a repository or a folder."""
        engine = self._source.engine
        address = re.search(r"[\w+]+://[^\s;]+", wanted)
        file = posixpath.basename(re.split("[?#]", address[0])[0] if address else path)
        if file == self._spec.release.wheel.file:
            entry.explain(f"SPEC stands for {engine.name}")
        elif not address and machine.installed_name(machine.resolve(path)) == "":
            entry.explain(f"{engine.name} is installed from there already")
        elif self._is_the_engine(wanted if address else path, None if address else machine):
            self._refuse(wanted if address else path, entry)
        elif file.endswith(".whl") and (address or file in self._wheels):
            wheel = address[0] if address else os.path.abspath(self._wheels[file])
            self._wish(package_name(file.partition("-")[0]), wheel, entry)
        else:
            entry.leave(f"build a wheel of {wanted} for `enginekiln pin --with`")

    def _is_the_engine(self, place: str, machine: Machine | None) -> bool:
        package = self._source.engine.package
        if machine and machine.matches(f"{place}/*"):
            return any(machine.matches(f"{place}/{up}{package}/__init__.py") for up in ("", "*/"))
        name = rf"(?i)(^|/){package}(-(\d|\*|src|source|fork|main)|\*|\.git|/|\[| *@|$)"
        return bool(re.search(name, place))

    def _refuse(self, wanted: str, entry: Entry) -> None:
        if not self._force:
            raise InputError(
                f"it installs {wanted}, which may be another build than {self._source}. Name that "
                "build as SPEC (a release, a wheel, or git+URL@COMMIT with --binaries). Add "
                "--force if SPEC is that build already."
            )
        entry.leave(f"{wanted}, in whose place {self._source} is used")


def _requirement(text: str) -> Requirement | None:
    """If it asks an index for a name."""
    try:
        need = Requirement(text)
    except InvalidRequirement:
        return None
    return None if need.url or text.endswith((".whl", ".tar.gz", ".zip")) else need
