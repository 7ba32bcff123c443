"""Makes a lane for a release, by resolving and pinning every package that the release runs with."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode
from enginekiln.engines import ENGINES
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.origins import origin_of
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.urls import redact
from enginekiln.lanes.lane import Lane, Release, Replacement
from enginekiln.lanes.overrides import OverrideEdits, format_overrides
from enginekiln.lanes.releases import base_wheel, best_wheel, named_file, open_release, runs_on
from enginekiln.lanes.resolver import Policy, Resolution, UnresolvableError, resolve_requirements
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import Target
from enginekiln.patches.requirements import applies, needs_of, with_extras
from enginekiln.wheels.binaries import linked_libraries
from enginekiln.wheels.wheel import Wheel, WheelName

# A package that a release requires is sometimes uploaded just after the release.
_UPLOAD_GRACE = timedelta(days=1)


def pin_lane(
    path: Path,
    spec: Spec,
    earlier: Lane | None = None,
    patched: Sequence[str] = (),
    first: Lane | None = None,
    changes: OverrideEdits | None = None,
) -> Lane:
    """Resolve the runtime of the release in `spec`, and return a lane to be stored at `path`.

    The lane keeps the modules and overrides of the `earlier` lane, and also its constraints if the
    release is the same. `patched` lists the requirements that the series adds or changes. A lock
    for a further CPU prefers the versions in the lane's `first` lock.
    """
    release, target, earlier = spec.release, spec.target, earlier or first
    edits = changes or OverrideEdits()
    overrides, engine = edits.over(earlier), release.wheel.name
    if engine in overrides:
        raise UsageError(f"{engine} is the lane's own package. Name its base as the SPEC.")
    given = tuple(override for override in overrides.values() if isinstance(override, Pin))
    lane = Lane(path, release, target.python, (), given, {}, cpu=target.cpu, indexes=spec.indexes)
    lane.require_one_cpu()
    constraints = earlier.constraints if earlier and str(earlier.release) == str(release) else {}
    if earlier and earlier.constraints and not constraints:
        note(f"the constraints for {earlier.release} are dropped: {', '.join(earlier.constraints)}")
    with open_release(release) as tree:
        needs, base = needs_of(tree.wheel), tree.wheel.path
        known = tuple(f"{pin.name}=={pin.version}" for pin in first.runtime) if first else ()
        preferred = known or _installed_versions(release) or _tested_versions(tree)
    bounds = _parse_constraints(constraints, path)
    policy = Policy(preferred, bounds, wheels_only=True, indexes=spec.indexes)
    if files := tuple(pip_client().constraints):
        note(f"pip's constraints bind this lock: {' '.join(map(redact, files))}")
    policy = policy._replace(before=_release_date(spec), constraint_files=files, given=given)
    asked = [_requirement(name, each, needs) for name, each in overrides.items() if each]
    from_patches = [t for t in patched if canonical_name(Requirement(t).name) not in overrides]
    kept = [need for need in needs if canonical_name(need.name) not in overrides]
    if release.is_on_an_index:
        wanted = [f"{engine}=={release.version}"]
        # `==` also matches a local version such as +cu129, whose requirements may differ.
        policy = policy._replace(constraints=(*policy.constraints, f"{engine}==={release.version}"))
    else:  # Override it, so that a plugin that requires the engine gets this wheel too.
        wanted = [f"{engine} @ {base_wheel(release).absolute().as_uri()}"]
        policy = policy._replace(given=(*given, release.wheel), overrides=tuple(wanted))
    # uv allows a pre-release only where a direct requirement names one.
    wanted += [str(need) for need in kept if need.specifier.prereleases]
    wanted += [*from_patches, *asked]
    policy = policy._replace(overrides=(*policy.overrides, *from_patches, *asked))
    resolver = _RuntimeResolver(kept, target, policy)
    found = resolver.resolve(wanted)
    dependents = {package for name in overrides for package in found.required_by.get(name, ())}
    if removed := [name for name, override in overrides.items() if not override]:
        found = resolver.without(removed, found, wanted, edits)
    found = resolver.with_one_toolkit(wanted, found, base)
    runtime = tuple(pin for pin in found.pins if pin.name != engine)
    # FlashInfer compiles at run time, so it has nothing to prune.
    pruned = tuple(p.name for p in runtime if p.name in ENGINES and not p.file.endswith("-any.whl"))
    lane = lane._replace(runtime=runtime, extras=found.extras, packages=format_overrides(overrides))
    return lane._replace(
        pruned=pruned,
        replaced=tuple(resolver.replaced.values()),
        modules=earlier.modules if earlier else (),
        constraints=constraints,
        loosened=tuple(p.name for p in runtime if p.name in dependents and _clashes(p, lane)),
    )


def _requirement(name: str, override: str | Pin, needs: list[Requirement]) -> str:
    """Format an override as a requirement, with the extras that the engine asks of it."""
    if isinstance(override, Pin):
        return f"{with_extras(name, needs)} @ {named_file(override).absolute().as_uri()}"
    need = Requirement(override)
    return f"{with_extras(name, [*needs, need])}{need.specifier}"


def _clashes(package: Pin, lane: Lane) -> bool:
    """Say whether a package's own requirements contradict one of the lane's overrides."""
    with Wheel(named_file(package)) as wheel:
        needs = list(map(Requirement, wheel.header_values("METADATA", "Requires-Dist")))
    extras = ["", *lane.extras.get(package.name, ())]
    for need in needs:
        name = canonical_name(need.name)
        if name in lane.packages and any(applies(need, lane.python, lane.cpu, e) for e in extras):
            pin = lane.pin_of(name)
            if not (pin and need.specifier.contains(pin.version, prereleases=True)):
                warn(
                    f"{package.name} requires {need}. The bundle's copy of it will not, as you ask"
                )
                return True
    return False


def _installed_versions(release: Release) -> tuple[str, ...]:
    """Return the versions beside a base that was taken from an environment or image."""
    if neighbours := origin_of(release.wheel).neighbours:
        with suppress(InputError):  # The environment or image may be gone.
            return tuple(map("==".join, neighbours(release.wheel).items()))
    return ()


def _parse_constraints(constraints: Iterable[str], path: Path) -> tuple[str, ...]:
    try:
        return tuple(str(Requirement(text)) for text in constraints)
    except InvalidRequirement as error:
        raise InputError(
            f"{path} has a bad constraint. Write it like numpy<2.3:\n{error}"
        ) from None


def _tested_versions(tree: SourceTree) -> tuple[str, ...]:
    """Return the versions that upstream's tests use, from a lock in its source tree."""
    file = next(filter(None, map(tree.get, tree.engine.tested_locks)), None)
    # Without the local part: upstream tests torch's own builds, such as 2.13.0+cu130.
    return tuple(re.findall(r"(?m)^[\w.-]+==[\w.!]+", decode(file.data))) if file else ()


def _release_date(spec: Spec) -> datetime | None:
    """Return the time after which uploads are ignored, if the release is from an index."""
    if not spec.release.is_on_an_index:
        return None
    engine = f"{spec.release.wheel.name}=={spec.release.version}"
    policy = Policy(alone=True, wheels_only=True, indexes=spec.indexes)
    if not (uploaded := resolve_requirements([engine], spec.target, policy).uploaded):
        note(f"the index gives no upload time for {engine}, so newer packages count too")
    return min(uploaded.values()) + _UPLOAD_GRACE if uploaded else None


class _RuntimeResolver:
    """Resolves a runtime in several passes, and remembers what it had to relax."""

    def __init__(self, needs: list[Requirement], target: Target, policy: Policy) -> None:
        self.needs, self.target, self.policy = needs, target, policy
        self.replaced: dict[str, Replacement] = {}

    def resolve(self, wanted: list[str], constraints: tuple[str, ...] = ()) -> Resolution:
        """Resolve, and on failure relax sdist-only pins and then the release date."""
        while True:
            overrides = self.policy.overrides + tuple(map(str, self.replaced.values()))
            bounds = self.policy.constraints + constraints
            policy = self.policy._replace(overrides=overrides, constraints=bounds)
            try:
                return resolve_requirements(wanted, self.target, policy)
            except UnresolvableError as error:
                if self._replace_sdist_only_pins(str(error)):
                    continue
                if not policy.before:
                    raise
            found = resolve_requirements(wanted, self.target, policy._replace(before=None))
            note("no lock can be made of packages dated up to the release, so newer ones count")
            self.policy = self.policy._replace(before=None)
            return found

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
