"""Makes a lane for a release, by resolving and pinning every package that the release runs with."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import Version

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.reporting import note, warn
from enginekiln.base.text import decode
from enginekiln.engines import ENGINES
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.origins.image import is_in_an_image
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.urls import redact
from enginekiln.lanes import vendors
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.overrides import OverrideEdits, format_overrides
from enginekiln.lanes.releases import (
    NEWEST_GLIBC,
    base_wheel,
    named_file,
    open_release,
    warn_of_withdrawal,
)
from enginekiln.lanes.resolver import Policy, resolve_requirements
from enginekiln.lanes.runtime_resolver import RuntimeResolver
from enginekiln.lanes.specs import Spec
from enginekiln.patches.requirements import applies, needs_of, with_extras
from enginekiln.wheels.tags import glibc_minor, python_for
from enginekiln.wheels.wheel import Wheel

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
    spec.target.require_supported_python()
    release, edits = spec.release, changes or OverrideEdits()
    start = _starting_lock(spec, earlier, edits)
    earlier = earlier or first or start
    overrides, engine = edits.over(earlier), release.wheel.name
    if engine in overrides:
        raise UsageError(f"{engine} is the lane's own package. Name its base as the SPEC.")
    backend, installed = vendors.backend_of_release(release), vendors.installed_versions(release)
    copied = vendors.installed_builds(spec, backend, installed, overrides)
    given = (*copied, *(override for override in overrides.values() if isinstance(override, Pin)))
    python, cpu = spec.target.python, spec.target.cpu
    lane = Lane(path, release, python, (), given, {}, cpu=cpu, indexes=spec.indexes)
    _require_installable(lane)
    constraints = earlier.constraints if earlier and str(earlier.release) == str(release) else {}
    if earlier and earlier.constraints and not constraints:
        note(f"the constraints for {earlier.release} are dropped: {', '.join(earlier.constraints)}")
    held = {p.name: p for p in start.runtime if p.name not in edits.reset} if start else {}
    target = spec.target.with_glibc_of(p.file for p in (release.wheel, *given, *held.values()))
    # The lock's own versions come first, and then those of the lock for its first CPU.
    locked = _versions([*(first.runtime if first else ()), *held.values()]) | dict(edits.preferred)
    with open_release(release) as tree:
        tree.removed_members(overrides)  # Refuses a fork that would lose a part unasked.
        parts = [part.package for part in tree.engine.optional]
        needs, base = needs_of(tree.wheel), tree.wheel.path
        tested = {} if installed else _tested_versions(tree)
    policy = Policy(
        _preferred(installed | locked, vendors.builds_on_indexes(spec, backend), tested),
        _parse_constraints(constraints, path),
        before=_release_date(spec._replace(target=target)),
        undated=tuple(locked),
        wheels_only=True,
        constraint_files=tuple(pip_client().constraints),
        indexes=spec.indexes,
        given=given,
    )
    if files := policy.constraint_files:
        note(f"pip's constraints bind this lock: {' '.join(map(redact, files))}")
    asked = [text for text in patched if canonical_name(Requirement(text).name) not in overrides]
    asked += [_requirement(name, each, needs) for name, each in overrides.items() if each]
    asked += [_requirement(pin.name, pin, needs) for pin in copied]
    kept = [need for need in needs if canonical_name(need.name) not in overrides]
    wanted, policy = _with_engine(release, policy)
    # uv allows a pre-release only where a direct requirement names one.
    wanted += [*(str(need) for need in kept if need.specifier.prereleases), *asked]
    policy = policy._replace(overrides=(*policy.overrides, *asked))
    resolver = RuntimeResolver(kept, target.for_vendor(backend), policy, _exact(locked))
    found = resolver.resolve(wanted)
    dependents = {package for name in overrides for package in found.required_by.get(name, ())}
    if removed := [name for name, override in overrides.items() if not (override or name in parts)]:
        found = resolver.without(removed, found, wanted, edits)
    found = resolver.with_one_toolkit(wanted, found, base)
    runtime = tuple(pin for pin in found.pins if pin.name != engine)
    if start and (start.cpu, start.python) == (cpu, python):
        runtime = tuple(_same_file(pin, held.get(pin.name)) for pin in runtime)
    lane = lane._replace(runtime=runtime, extras=found.extras, packages=format_overrides(overrides))
    # An engine with no GPU code of its own, such as SGLang, is for the GPUs of its torch.
    lane = lane._replace(vendor=backend.vendor if backend else lane.vendor_of_torch(named_file))
    lane.require_one_vendor()
    vendors.require_own_gpu_code(lane)
    if not is_in_an_image(release.wheel):  # An image that is patched keeps its own torch.
        lane.require_gpu_torch(named_file)
    for pin in (pin for pin in runtime if pin.name in found.withdrawn):
        warn_of_withdrawal(pin.file, found.withdrawn[pin.name])
    return lane._replace(
        pruned=_pruned(runtime, start),
        replaced=tuple(resolver.replaced.values()),
        modules=earlier.modules if earlier else (),
        sources={p.name: own for p in runtime if earlier and (own := earlier.sources_for(p))},
        constraints=constraints,
        loosened=tuple(p.name for p in runtime if p.name in dependents and _clashes(p, lane)),
    )


def _starting_lock(spec: Spec, earlier: Lane | None, edits: OverrideEdits) -> Lane | None:
    """Return the lock whose packages stay where they can, or None to choose them all anew.

    They are chosen anew for another wheel. They also are if a command has no edits, and names a
    release or a new index, because then that is all that it can be asking for.
    """
    has_edits = bool(edits.overrides or edits.reset)
    if spec.lane and spec.is_whole_lane:
        return spec.lane if has_edits or set(spec.indexes) == set(spec.lane.indexes) else None
    has_same_wheel = earlier and earlier.release.wheel.sha256 == spec.release.wheel.sha256
    return earlier if has_same_wheel and (has_edits or spec.release.source) else None


def _require_installable(lane: Lane) -> None:
    """Refuse a lane with a wheel for another CPU, another Python or too new a glibc."""
    lane.require_one_cpu()
    for file in (pin.file for pin in (lane.release.wheel, *lane.runtime)):
        if (python := python_for(file, lane.python)) != lane.python:
            raise InputError(
                f"{file} is for Python {python}, and the lane for {lane.python}. Name another "
                f"wheel, or give --python {python}."
            )
        if glibc_minor(file) > NEWEST_GLIBC:
            raise InputError(
                f"{file} needs a newer glibc than 2.{NEWEST_GLIBC}, the newest that enginekiln "
                "locks for. Name a wheel for an older one."
            )


def _with_engine(release: Release, policy: Policy) -> tuple[list[str], Policy]:
    """Return the requirement for the engine, and a policy under which only its wheel meets that."""
    engine = release.wheel.name
    if release.is_on_an_index and not release.wheel.url:
        # `==` also matches a local version such as +cu129, whose requirements may differ.
        constraints = (*policy.constraints, f"{engine}==={release.version}")
        return [f"{engine}=={release.version}"], policy._replace(constraints=constraints)
    # Override it, so that a plugin that requires the engine gets this wheel too.
    wanted = f"{engine} @ {base_wheel(release).absolute().as_uri()}"
    return [wanted], policy._replace(given=(*policy.given, release.wheel), overrides=(wanted,))


def _versions(pins: Iterable[Pin]) -> dict[str, str]:
    return {pin.name: pin.version for pin in pins}


def _exact(versions: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{name}=={version}" for name, version in versions.items())


def _preferred(
    held: Mapping[str, str], offered: Mapping[str, list[Version]], tested: Mapping[str, str]
) -> tuple[str, ...]:
    """List the preferred versions: the `held` ones, or else those that upstream tested.

    Where the lane's indexes offer the vendor's own builds of a package, those come first.
    """
    versions = {name: [version] for name, version in {**tested, **held}.items()}
    for name, builds in offered.items():
        same = [str(build) for build in builds if held.get(name) in (str(build), build.public)]
        versions[name] = same or [*map(str, builds), *versions.get(name, ())]
    return tuple(f"{name}=={version}" for name, each in versions.items() for version in each)


def _same_file(found: Pin, held: Pin | None) -> Pin:
    """Keep the locked wheel of a version that stays, though the index may have gained another."""
    if not held or held.origin or found.origin or not held.file.endswith(".whl"):
        return found
    return held if (held.version, held.location) == (found.version, found.location) else found


def _pruned(runtime: Iterable[Pin], start: Lane | None) -> tuple[str, ...]:
    """Choose the packages to prune, and keep the choice of the starting lock for those in it."""

    def is_pruned(pin: Pin) -> bool:
        if start and start.pin_of(pin.name):
            return pin.name in start.pruned
        # FlashInfer compiles at run time, so it has nothing to prune.
        return pin.name in ENGINES and not pin.file.endswith("-any.whl")

    return tuple(pin.name for pin in filter(is_pruned, runtime))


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


def _parse_constraints(constraints: Iterable[str], path: Path) -> tuple[str, ...]:
    try:
        return tuple(str(Requirement(text)) for text in constraints)
    except InvalidRequirement as error:
        raise InputError(
            f"{path} has a bad constraint. Write it like numpy<2.3:\n{error}"
        ) from None


def _tested_versions(tree: SourceTree) -> dict[str, str]:
    """Return the versions that upstream's tests use, from a lock in its source tree."""
    file = next(filter(None, map(tree.get, tree.engine.tested_locks)), None)
    # Without the local part: upstream tests torch's own builds, such as 2.13.0+cu130.
    listed = re.findall(r"(?m)^([\w.-]+)==([\w.!]+)", decode(file.data)) if file else []
    return {canonical_name(name): version for name, version in listed}


def _release_date(spec: Spec) -> datetime | None:
    """Return the time after which uploads are ignored, if the release is from an index."""
    if not spec.release.is_on_an_index:
        return None
    if spec.release.wheel.url:  # The index may no longer list this nightly.
        note(f"{spec.release} is a nightly, so it is locked with today's packages")
        return None
    engine = f"{spec.release.wheel.name}=={spec.release.version}"
    policy = Policy(alone=True, wheels_only=True, indexes=spec.indexes)
    if not (uploaded := resolve_requirements([engine], spec.target, policy).uploaded):
        note(f"the index gives no upload time for {engine}, so newer packages count too")
    return min(uploaded.values()) + _UPLOAD_GRACE if uploaded else None
