"""The steps that write a folder from which stock pip or uv installs a lane in one command.

A wheelhouse holds only the wheels that we build. A bundle holds the whole runtime too.
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.platforms import installs_on
from enginekiln.steps import attestation
from enginekiln.steps.assembly import read_manifest
from enginekiln.steps.bundle_folder import HEADING, REQUIREMENTS, USERS_WHEEL, BundleFolder, Source
from enginekiln.wheels.licenses import Licenses, licenses_of
from enginekiln.wheels.wheel import Wheel, rewrite


def write_wheelhouse(*, lane: Lane, wheels: Sequence[Path], out: Path) -> None:
    """Write the built wheels and a lock that takes the rest of the runtime from an index."""
    _fill(lane, wheels, None, out)


def write_bundle(
    *,
    lane: Lane,
    wheels: Sequence[Path],
    runtime: Sequence[Path] = (),
    for_user: bool = False,
    out: Path,
) -> None:
    """Write the built wheels, the rest of the runtime, and a lock that needs no index.

    With `for_user`, `out` is the user's folder, and not one of Bazel's.
    """
    with atomic.scratch_beside(out / REQUIREMENTS) as scratch:
        fixed = [_with_fixed_tags(path, scratch / path.name, lane.cpu) for path in runtime]
        others = {path.name: path for path in runtime}
        _fill(lane, [*filter(None, fixed), *wheels], others, out, for_user)


def _with_fixed_tags(source: Path, path: Path, cpu: str) -> Path | None:
    """Copy a wheel whose metadata has no tag for the CPU, and give it those of its file name.

    Such a wheel fails `pip check`. NVIDIA's cuSPARSELt for aarch64 is one: it says `sbsa`.
    """
    if path.name.endswith("-any.whl"):
        return None
    with Wheel(source) as wheel:
        if any(installs_on(f"{tag}.whl", cpu) for tag in wheel.header_values("WHEEL", "Tag")):
            return None
        rewrite(wheel, {}, path)
    return path


def require_wheels(lane: Lane) -> None:
    """Refuse a lane whose runtime has an sdist, which would not install offline."""
    for pin in lane.runtime:
        if not pin.file.endswith(".whl"):
            raise InputError(
                f"{lane.path} locks {pin.file}, which is no wheel, and so does not install "
                f"offline. Lock it anew with `enginekiln pin {lane.name} {lane.name} "
                f"--cpu {lane.cpu}`."
            )


def _fill(
    lane: Lane,
    wheels: Sequence[Path],
    runtime: Mapping[str, Path] | None,
    out: Path,
    for_user: bool = False,
) -> None:
    """Write the wheels, the SBOM, the provenance and the requirements file."""
    folder = BundleFolder(out)
    pins = {pin.name: pin for pin in lane.runtime}
    for wheel in wheels:
        pin = Pin.of_wheel(wheel.name)
        require_needs(wheel, lane)
        pins[pin.name] = pin._replace(sha256=sha256_of(wheel))
    files = {**(runtime or {}), **{wheel.name: wheel for wheel in wheels}}
    sources = {p.file: Source(files[p.file], p.sha256) for p in pins.values() if p.file in files}
    users = folder.users_wheels(sources)
    requirements = _requirements(lane, pins, users, is_whole=runtime is not None)
    built = {wheel.name for wheel in wheels}
    subjects = {pin.file: pin.sha256 for pin in pins.values() if pin.file in built}
    subjects[REQUIREMENTS] = hashlib.sha256(requirements).hexdigest()
    kind = "wheelhouse" if runtime is None else "bundle"
    licenses = {name: _licenses(path) for name, path in (runtime or {}).items()}
    documents = attestation.documents(
        str(lane.release), subjects, lane.target, lane.runtime, wheels, kind, licenses=licenses
    )
    ours = {name: source for name, source in sources.items() if name not in users}
    folder.write(ours, {**documents, REQUIREMENTS: requirements}, for_user)


def _licenses(path: Path) -> Licenses:
    with Wheel(path) as wheel:
        return licenses_of(wheel)


def _requirements(
    lane: Lane, pins: Mapping[str, Pin], users_wheels: Sequence[str], is_whole: bool
) -> bytes:
    """Render requirements.txt, with a hash for every package."""
    lines = [
        f"# {lane.release} {HEADING} {lane.target}.",
        "# Install with: pip install -r requirements.txt",
        "# Or, in this folder: uv pip install --compile-bytecode -r requirements.txt",
        *(USERS_WHEEL + name for name in users_wheels),
        *(["--no-index"] if is_whole else []),
        "--find-links .",
    ]
    for name, pin in sorted(pins.items()):
        # pip 23.2 takes a package with extras for another one, which needs its own hash.
        extras = [f"{name}[{','.join(lane.extras[name])}]"] if name in lane.extras else []
        lines += [f"{form}=={pin.version} --hash=sha256:{pin.sha256}" for form in (name, *extras)]
    return "\n".join([*lines, ""]).encode()


def require_needs(path: Path, lane: Lane) -> None:
    """Refuse a wheel whose patches require a package that the lane does not lock."""
    with Wheel(path) as wheel:
        described = read_manifest(wheel)
    if not (described and described.requirements):
        return
    # These are slow to import, and few series change a requirement.
    from packaging.requirements import Requirement  # noqa: PLC0415

    from enginekiln.patches.requirements import applies  # noqa: PLC0415

    for name, lines in described.requirements.items():
        for need in map(Requirement, lines):
            pin = lane.pin_of(name)
            met = pin and need.specifier.contains(pin.version, prereleases=True)
            if not met and applies(need, lane.python, lane.cpu):
                raise InputError(
                    f"a patch requires {need}, and {lane.path} locks "
                    f"{f'{name} {pin.version}' if pin else 'no such package'}. "
                    f"Lock it anew with `enginekiln pin {lane.name} {lane.name}`."
                )
