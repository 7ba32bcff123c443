"""Makes a lane for a release, with its whole runtime locked."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.base.text import decode
from enginekiln.engines import ENGINES
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.pin import canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.fetch.transport import redact
from enginekiln.lanes.lane import CUDA_RUNTIME, Lane, Release, Replacement
from enginekiln.lanes.releases import best_wheel, open_release, runs_on
from enginekiln.lanes.resolver import Policy, Resolution, UnresolvableError, resolve_requirements
from enginekiln.lanes.target import Target

_COMPILER = ("nvidia-cuda-nvcc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm")
# These carry the toolkit's own version. CCCL refuses a compiler and headers that differ in it.
_TOOLKIT = (*_COMPILER, "nvidia-cuda-nvrtc", "nvidia-cuda-cupti", "nvidia-nvjitlink", "nvidia-nvtx")
# What a release pins is sometimes uploaded just after it.
_GRACE = timedelta(days=1)


def pin_lane(
    path: Path,
    release: Release,
    target: Target,
    earlier: Lane | None = None,
    patched: Sequence[str] = (),
    first: Lane | None = None,
) -> Lane:
    """The modules of an `earlier` lane stay, and so do its constraints if the release does.

    `patched` are the requirements that a series adds or changes. A lock for a further CPU
    takes the versions of the lane's `first` lock, wherever they fit.
    """
    engine = release.wheel
    Lane(path, release, target.python, (), (), {}, cpu=target.cpu).require_one_cpu()
    earlier = earlier or first
    constraints = earlier.constraints if earlier and str(earlier.release) == str(release) else {}
    if earlier and earlier.constraints and not constraints:
        note(f"the constraints for {earlier.release} are dropped: {', '.join(earlier.constraints)}")
    with open_release(release) as tree:
        listed = map(Requirement, tree.wheel.header_values("METADATA", "Requires-Dist"))
        needs = [need for need in listed if "extra" not in str(need.marker)]
        known = tuple(f"{pin.name}=={pin.version}" for pin in first.runtime) if first else ()
        preferred = known or _tested_versions(tree)
        policy = Policy(
            preferred,
            _checked(constraints, path),
            wheels_only=True,
        )
    wanted = [f"{engine.name}=={engine.version}"]
    if files := tuple(pip_client().constraints):
        note(f"pip's constraints bind this lock: {' '.join(map(redact, files))}")
    policy = policy._replace(before=_release_date(wanted, target), constraint_files=files)
    # uv allows a pre-release only where a direct requirement names one.
    wanted += [str(need) for need in needs if need.specifier.prereleases]
    wanted += patched
    locking = _Locking(needs, target, policy._replace(overrides=tuple(patched)))
    pins, extras, _ = locking.with_one_toolkit(wanted, locking.resolve(wanted))
    runtime = tuple(pin for pin in pins if pin.name != engine.name)
    # FlashInfer compiles at run time, so it has nothing to prune.
    pruned = tuple(p.name for p in runtime if p.name in ENGINES and not p.file.endswith("-any.whl"))
    replaced, modules = tuple(locking.replaced.values()), earlier.modules if earlier else ()
    locked = Lane(path, release, target.python, pruned, runtime, extras, replaced, modules)
    return locked._replace(constraints=constraints, cpu=target.cpu)


def _checked(constraints: Iterable[str], path: Path) -> tuple[str, ...]:
    try:
        return tuple(str(Requirement(text)) for text in constraints)
    except InvalidRequirement as error:
        raise InputError(
            f"{path} has a bad constraint. Write it like numpy<2.3:\n{error}"
        ) from None


def _tested_versions(tree: SourceTree) -> tuple[str, ...]:
    file = next(filter(None, map(tree.get, tree.engine.tested_locks)), None)
    # Without the local part: upstream tests torch's own builds, such as 2.13.0+cu130.
    return tuple(re.findall(r"(?m)^[\w.-]+==[\w.!]+", decode(file.data))) if file else ()


def _release_date(engine: list[str], target: Target) -> datetime | None:
    uploaded = resolve_requirements(engine, target, Policy(alone=True, wheels_only=True)).uploaded
    if not uploaded:
        note(f"the index gives no upload time for {engine[0]}, so newer packages count too")
    return min(uploaded.values()) + _GRACE if uploaded else None


class _Locking:
    """Keeps what it had to give up, so that a second resolution starts from there."""

    def __init__(self, needs: list[Requirement], target: Target, policy: Policy) -> None:
        self.needs, self.target, self.policy = needs, target, policy
        self.replaced: dict[str, Replacement] = {}

    def resolve(self, wanted: list[str], constraints: tuple[str, ...] = ()) -> Resolution:
        while True:
            overrides = self.policy.overrides + tuple(map(str, self.replaced.values()))
            bounds = self.policy.constraints + constraints
            policy = self.policy._replace(overrides=overrides, constraints=bounds)
            try:
                return resolve_requirements(wanted, self.target, policy)
            except UnresolvableError as error:
                if self._replace_stubs(str(error)):
                    continue
                if not policy.before:
                    raise
            found = resolve_requirements(wanted, self.target, policy._replace(before=None))
            note("no lock can be made of packages dated up to the release, so newer ones count")
            self.policy = self.policy._replace(before=None)
            return found

    def with_one_toolkit(self, wanted: list[str], first: Resolution) -> Resolution:
        """Add the compiler for torch's CUDA runtime, and hold the rest to its version."""
        versions = {pin.name: pin.version for pin in first.pins}
        if CUDA_RUNTIME not in versions:
            return first
        runtime = f"{CUDA_RUNTIME}=={versions[CUDA_RUNTIME]}"
        series = "{}.{}.*".format(*Version(versions[CUDA_RUNTIME]).release)
        compiles = any(engine.generators for engine in ENGINES.values() if engine.name in versions)
        compiler = _COMPILER if compiles else ()
        constraints = (runtime, *(f"{name}=={series}" for name in _TOOLKIT))
        try:
            return self.resolve([*wanted, *compiler], constraints)
        except UnresolvableError as error:
            raise InputError(
                f"{error}\nThe release needs {runtime}, and CUDA's packages work only as one set, "
                f"so each must be {series}. Pin another release."
            ) from None

    def _replace_stubs(self, complaint: str) -> bool:
        """Whether the complaint was about a pin of the engine that has a stand-in."""
        count = len(self.replaced)
        for need in self.needs:
            name = canonical_name(need.name)
            exact = re.fullmatch(r"==([\w.!]+)", str(need.specifier))
            if not exact or name in self.replaced or f"{name}==" not in complaint:
                continue
            if version := _nearest_with_wheel(name, Version(exact[1]), self.target):
                reason = f"{exact[1]} has no wheel, and its sdist runs code while it installs"
                self.replaced[name] = Replacement(name, exact[1], str(version), reason)
                note(f"{name} {version} is locked, because {reason}")
        return len(self.replaced) > count


def _nearest_with_wheel(name: str, version: Version, target: Target) -> Version | None:
    """For a version with no wheel, the next one of the same minor release that has one."""
    files: dict[Version, list[str]] = {}
    links = pip_client().links(name, [])
    for link in (link for link in links if link.yanked is None and runs_on(link, target)):
        with suppress(InvalidWheelFilename, InvalidVersion):
            project, found, _, _ = parse_wheel_filename(link.file)
            if project == name and found >= version and found.release[:2] == version.release[:2]:
                files.setdefault(found, []).append(link.file)
    nearest = min((found for found in files if best_wheel(files[found], target)), default=None)
    return nearest if nearest != version else None
