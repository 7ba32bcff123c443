"""Turns the `pip install` and `pip uninstall` calls of a Dockerfile into overrides of a lock."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from enginekiln.engines import package_name
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.origins.image import is_in_an_image
from enginekiln.importer.dockerfiles.chroot import joined
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.rootfs import RootFs
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError
from enginekiln.importer.scripts.container import Result
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.resolver import Policy, UnresolvableError, resolve_requirements
from enginekiln.lanes.specs import Spec
from enginekiln.patches.requirements import applies, needs_of

_ABSENT = "the lock is left with no {}"
_UPGRADES = {"-U", "--upgrade", "-P", "--upgrade-package"}
_REINSTALLS = {"--force-reinstall", "--reinstall", "--reinstall-package"}
_REINSTALLS |= {"-I", "--ignore-installed"}
_OTHER_FOLDER = {"-t", "--target", "--prefix", "--root"}
_CONSTRAINTS = {"-c", "--constraint", "--constraints", "--override", "--overrides"}
_INDEX = re.compile(
    r"-i|-f|--(extra-|default-)?index(-url)?|--find-links|\w+(?<!NO)_(URL|INDEX|LINKS)"
)


class Installs:
    """The packages that one stage has added, replaced or removed so far."""

    def __init__(
        self, spec: Spec, source: SourceTree, wheels: Mapping[str, Path], force: bool
    ) -> None:
        """`wheels` maps the names of the context's wheels to their paths."""
        self._spec, self._source, self._wheels, self._force = spec, source, wheels, force
        self._needs = {package_name(need.name): need for need in needs_of(source.wheel)}
        self._locked = {pin.name: pin.version for pin in spec.lane.runtime} if spec.lane else {}
        # By package: what `enginekiln pin --with` would take, or None to remove the package.
        self.overrides: dict[str, str | None] = {}
        self.lines: dict[str, int] = {}  # The line that last set each override.
        # Uninstalled packages that the old lock did not have.
        self.uninstalled: dict[str, Entry] = {}
        self.reinstalled: set[str] = set()  # The packages that the last step installed afresh.
        self.has_engine = False  # Whether a step has installed SPEC's engine.

    def read(self, result: Result, rootfs: RootFs, entry: Entry, is_incomplete: bool) -> None:
        """Take in the calls that the sandbox's pip logged during one RUN.

        The stage `is_incomplete` if an earlier line was left to the user.
        """
        self.reinstalled = set()
        rows = (json.loads(line[4:]) for line in result.log if line.startswith("pip "))
        for command, all_wanted, options, folder in rows:
            if "--dry-run" in options:
                continue
            if options.keys() & _CONSTRAINTS:
                advice = "Put them under `constraints` in the lane's lock"
                raise UnknownEffectError("installs with constraints", advice)
            for wanted in all_wanted:
                if command == "uninstall":
                    self._remove(package_name(re.split(r"[^\w.-]", wanted)[0]), entry)
                elif need := _requirement(wanted):
                    self._add(need, options, entry)
                else:
                    path = joined(folder, wanted.partition("[")[0])
                    self._add_file(wanted, path, rootfs, entry, is_incomplete)

    def adopt(self, other: "Installs", entry: Entry) -> None:
        """Take over the overrides of another stage, whose whole environment `entry` copies."""
        for name, override in other.overrides.items():
            self._override(name, override, entry)

    def remove_from(self, lock: Lane) -> None:
        """Remove the packages that an override has brought into `lock`, and a line uninstalls."""
        for name, entry in list(self.uninstalled.items()):
            if lock.pin_of(name):
                entry.remarks.remove(_ABSENT.format(name))
                self._override(name, None, entry)

    def _override(self, name: str, override: str | None, entry: Entry) -> None:
        """Record an override, and whether it changes the installed version."""
        if name in self._locked and name not in self.overrides and override is not None:
            is_same = override.endswith(f"=={self._locked[name]}")
        else:
            is_same = override == self.overrides.get(name, "")
        self.reinstalled |= set() if is_same else {name}
        self.overrides[name], self.lines[name] = override, entry.line
        entry.packages[name] = override
        self.uninstalled.pop(name, None)

    def _remove(self, name: str, entry: Entry) -> None:
        if name == self._source.engine.name:
            self.reinstalled.add(name)
            entry.explain(f"SPEC stands for {name}")
        elif self._spec.lane and name not in self._locked:
            entry.explain(_ABSENT.format(name))
            if is_in_an_image(self._spec.release.wheel):
                entry.leave(f"the lane's image keeps its own {name}, if it has one")
            self.overrides.pop(name, None)
            self.uninstalled[name] = entry
        else:
            self._override(name, None, entry)

    def _add(self, need: Requirement, options: Mapping[str, str], entry: Entry) -> None:
        """Handle a requirement by name: make it an override, or explain why it needs none."""
        name, target = package_name(need.name), self._spec.target
        if not applies(need, target.python, target.cpu):
            entry.explain(f"{name} is for another platform")
            return
        need.marker, is_forced = None, bool(options.keys() & _REINSTALLS)
        self.reinstalled |= {name} if is_forced else set()
        may_upgrade = is_forced or bool(options.keys() & _UPGRADES)
        if name == self._source.engine.name:
            self._add_engine(need, may_upgrade, entry)
        elif name == "pip":
            entry.explain(f"{name} only installs")
        elif options.keys() & _OTHER_FOLDER:
            raise UnknownEffectError(f"installs {need} outside the environment")
        elif not may_upgrade and not need.extras and self._is_met(name, need.specifier):
            entry.explain(f"the runtime has {name}")
        elif indexes := [v for k, v in options.items() if _INDEX.fullmatch(k) and self._is_new(v)]:
            advice = "Give the lane that index with `enginekiln pin --index`"
            raise UnknownEffectError(f"installs {need} from {indexes[0]}", advice)
        else:
            self._override(name, str(self._merged(name, need, may_upgrade)), entry)
            if "--no-deps" in options:
                entry.explain("a lock takes each package's requirements too, despite --no-deps")

    def _is_new(self, index: str) -> bool:
        return index.rstrip("/") not in (known.rstrip("/") for known in self._spec.indexes)

    def _is_met(self, name: str, asked: SpecifierSet) -> bool:
        """Say whether pip would do nothing. An override would then drop the engine's own bound."""
        if name in self.overrides:
            return self.overrides[name] is not None and not asked
        if name in self._locked:
            is_exact = any(one.operator in ("==", "===") for one in asked)
            return not is_exact and asked.contains(self._locked[name], prereleases=True)
        return not self._spec.lane and name in self._needs and not asked

    def _merged(self, name: str, need: Requirement, may_upgrade: bool) -> Requirement:
        """Combine a requirement with the installed one: add extras, and keep a fitting version."""
        earlier = _requirement(self.overrides.get(name) or "")
        need.extras |= earlier.extras if earlier else set()
        equal = [one.version for one in need.specifier if one.operator in ("==", "===")]
        if may_upgrade and all(version.endswith("*") for version in equal):
            need.specifier &= self._newest(need)
        if may_upgrade or equal:
            return need
        if earlier:
            need.specifier = need.specifier or earlier.specifier
        elif name in self._locked and need.specifier.contains(self._locked[name], prereleases=True):
            need.specifier = SpecifierSet(f"=={self._locked[name]}")
        elif name in self._needs:
            need.specifier = need.specifier or self._needs[name].specifier
        return need

    def _newest(self, need: Requirement) -> SpecifierSet:
        """Ask for at least the version that `pip install -U` takes, as a lock would stay put."""
        if self._spec.lane:
            policy = Policy(alone=True, wheels_only=True, indexes=self._spec.indexes)
            with suppress(UnresolvableError):  # Locking reports it, with the Dockerfile's line.
                (newest,) = resolve_requirements([str(need)], self._spec.target, policy).pins
                return SpecifierSet(f">={Version(newest.version).public}")
        return SpecifierSet()

    def _add_engine(self, need: Requirement, may_upgrade: bool, entry: Entry) -> None:
        """Handle an install of the engine itself, which must be SPEC, and add its extras."""
        version = Version(self._source.wheel.name.version)
        is_exact = str(need.specifier).startswith("==")
        if not need.specifier.contains(version, prereleases=True) or (may_upgrade and not is_exact):
            self._refuse(str(need), entry)
        entry.explain(f"SPEC stands for {need.name}")
        self.has_engine = True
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

    def _add_file(
        self, wanted: str, path: str, rootfs: RootFs, entry: Entry, is_incomplete: bool
    ) -> None:
        """Handle an install of a wheel, an archive, a repository or a folder."""
        engine = self._source.engine
        address = re.search(r"[\w+]+://[^\s;]+", wanted)
        file = posixpath.basename(re.split("[?#]", address[0])[0] if address else path)
        if file == self._spec.release.wheel.file:
            entry.explain(f"SPEC stands for {engine.name}")
        elif not address and rootfs.installed_name(rootfs.resolve(path)) == "":
            entry.explain(f"{engine.name} is installed from there already")
        elif self._is_the_engine(wanted if address else path, None if address else rootfs):
            self._refuse(wanted if address else path, entry)
        elif file.endswith(".whl") and (address or file in self._wheels):
            wheel = address[0] if address else os.path.abspath(self._wheels[file])
            self._override(package_name(file.partition("-")[0]), wheel, entry)
        elif address or rootfs.matches(path) or not is_incomplete:
            advice = "Build its wheel with `pip wheel`, and give that to `enginekiln pin --with`"
            raise UnknownEffectError(f"builds and installs {wanted}", advice)
        else:
            entry.leave(f"lock {wanted}, which an earlier line could not make, with `pin --with`")

    def _is_the_engine(self, place: str, rootfs: RootFs | None) -> bool:
        """Say whether a folder or a URL holds the engine, by its files or else by its name."""
        package = self._source.engine.package
        if rootfs and rootfs.matches(f"{place}/*"):
            return any(rootfs.matches(f"{place}/{up}{package}/__init__.py") for up in ("", "*/"))
        name = rf"(?i)(^|/){package}(-(\d|\*|src|source|fork|main)|\*|\.git|/|\[| *@|$)"
        return bool(re.search(name, place))

    def _refuse(self, wanted: str, entry: Entry) -> None:
        """Refuse an install of another build of the engine, unless --force is given."""
        if not self._force:
            raise UnknownEffectError(
                f"installs {wanted}, which may be another build than {self._source}",
                "Name that build as SPEC (a release, a wheel, or git+URL@COMMIT with --binaries), "
                "and add --force if SPEC is that build already",
            )
        entry.leave(f"{wanted}, in whose place {self._source} is used")


def _requirement(text: str) -> Requirement | None:
    """Parse a requirement that asks an index for a name. Return None for any other kind."""
    try:
        need = Requirement(text)
    except InvalidRequirement:
        return None
    return None if need.url or text.endswith((".whl", ".tar.gz", ".zip")) else need
