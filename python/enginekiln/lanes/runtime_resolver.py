"""Resolves a lane's runtime in several passes, and relaxes a rule only where no lock meets it."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.engines import ENGINES
from enginekiln.fetch.pin import canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.lanes.lane import Replacement
from enginekiln.lanes.overrides import OverrideEdits
from enginekiln.lanes.releases import NEWEST_GLIBC, best_wheel, runs_on
from enginekiln.lanes.resolver import Policy, Resolution, UnresolvableError, resolve_requirements
from enginekiln.lanes.target import Target
from enginekiln.wheels.binaries import linked_libraries
from enginekiln.wheels.wheel import WheelName

# Tried in turn if a package has no wheel for the usual glibc. Ubuntu 22.04 has the first.
_NEWER_GLIBCS = ("2.35", f"2.{NEWEST_GLIBC}")


class RuntimeResolver:
    """Resolves one runtime, and remembers from pass to pass what it had to relax."""

    def __init__(
        self, needs: list[Requirement], target: Target, policy: Policy, locked: Collection[str]
    ) -> None:
        """`locked` are the preferred versions that a lock pins, which may be yanked by now."""
        self.needs, self.target, self.policy, self._locked = needs, target, policy, locked
        self.replaced: dict[str, Replacement] = {}

    def resolve(self, wanted: list[str], constraints: tuple[str, ...] = ()) -> Resolution:
        """Resolve, and on failure relax sdist-only pins, the release date and then the glibc."""
        before, first_failure = self.policy.before, None
        while True:
            overrides = self.policy.overrides + tuple(map(str, self.replaced.values()))
            bounds = self.policy.constraints + constraints
            policy = self.policy._replace(overrides=overrides, constraints=bounds, before=before)
            try:
                found = resolve_requirements(wanted, self.target, policy)
            except UnresolvableError as error:
                if self._replace_sdist_only_pins(str(error)):
                    continue
                if before:
                    before = None
                    continue
                if not error.lacks_a_wheel:
                    raise
                first_failure = first_failure or error
                if not self._raise_glibc():
                    raise first_failure from None
                before = self.policy.before
                continue
            if not self._stop_preferring(found.withdrawn):
                break
        if before != self.policy.before:
            note("no lock can be made of packages dated up to the release, so newer ones count")
            self.policy = self.policy._replace(before=None)
        return found

    def _raise_glibc(self) -> bool:
        """Move the target to the next newer glibc, and return whether there is one."""
        if newer := [v for v in _NEWER_GLIBCS if Version(v) > Version(self.target.glibc)]:
            self.target = self.target._replace(newer_glibc=newer[0])
        return bool(newer)

    def _stop_preferring(self, withdrawn: Collection[str]) -> bool:
        """Drop these packages' preferred versions, and return whether there were any.

        uv takes a yanked version that is merely preferred. pip takes one only if it is pinned.
        """
        preferred = self.policy.preferred
        kept = [v for v in preferred if v in self._locked or v.partition("==")[0] not in withdrawn]
        self.policy = self.policy._replace(preferred=tuple(kept))
        return len(kept) < len(preferred)

    def without(
        self, names: list[str], first: Resolution, wanted: list[str], edits: OverrideEdits
    ) -> Resolution:
        """Resolve again, with the named packages removed from the runtime."""
        asked = (name for name in names if name in edits.overrides)
        if absent := [name for name in asked if name not in first.required_by]:
            raise InputError(
                f"the runtime has no {absent[0]} to remove. Check the name. To undo --with, give "
                "--reset."
            )
        never = tuple(f"{name} ; sys_platform == 'never'" for name in names)
        self.policy = self.policy._replace(overrides=self.policy.overrides + never)
        return self.resolve(wanted)

    def with_one_toolkit(self, wanted: list[str], first: Resolution, base: Path) -> Resolution:
        """Resolve again, with the GPU vendor's compiler added and its packages at one version."""
        versions = {pin.name: pin.version for pin in first.pins}
        version = WheelName.parse(base.name).version
        toolkit = self.target.backend.toolkit(versions, version, linked_libraries(base))
        if not toolkit.constraints:
            return first
        compiles = any(engine.jit for engine in ENGINES.values() if engine.name in versions)
        try:
            compiler = toolkit.compiler if compiles else ()
            return self.resolve([*wanted, *compiler], tuple(toolkit.constraints))
        except UnresolvableError as error:
            raise InputError(f"{error}\n{toolkit.advice}") from None

    def _replace_sdist_only_pins(self, message: str) -> bool:
        """Replace each exact requirement in uv's message that has no wheel.

        Return whether any was replaced.
        """
        count = len(self.replaced)
        for need in self.needs:
            name = canonical_name(need.name)
            exact = re.fullmatch(r"==([\w.!]+)", str(need.specifier))
            if not exact or name in self.replaced or f"{name}==" not in message:
                continue
            if version := _nearest_with_wheel(name, Version(exact[1]), self.target, self.policy):
                reason = f"{exact[1]} has no wheel, and its sdist runs code while it installs"
                self.replaced[name] = Replacement(name, exact[1], str(version), reason)
                note(f"{name} {version} is locked, because {reason}")
        return len(self.replaced) > count


def _nearest_with_wheel(
    name: str, version: Version, target: Target, policy: Policy
) -> Version | None:
    """Return the next version in the same minor series that has a wheel.

    Return None if there is none, or if `version` itself has a wheel.
    """
    files: dict[Version, list[str]] = {}
    links = pip_client().including(policy.indexes).links(name, [])
    for link in (link for link in links if link.yanked is None and runs_on(link, target)):
        with suppress(InvalidWheelFilename, InvalidVersion):
            project, found, _, _ = parse_wheel_filename(link.file)
            if project == name and found >= version and found.release[:2] == version.release[:2]:
                files.setdefault(found, []).append(link.file)
    nearest = min((found for found in files if best_wheel(files[found], target)), default=None)
    return nearest if nearest != version else None
