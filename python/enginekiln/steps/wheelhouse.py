"""The steps that write a folder from which stock pip or uv installs a lane in one command.

A wheelhouse holds only the wheels that we build. A bundle holds the whole runtime too.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.platforms import installs_on
from enginekiln.steps import attestation
from enginekiln.steps.assembly import read_manifest
from enginekiln.wheels.wheel import Wheel, rewrite

_REQUIREMENTS = "requirements.txt"
_HEADING = "and its whole runtime, for"


def write_wheelhouse(*, lane: Lane, wheels: Sequence[Path], out: Path) -> None:
    """Write the built wheels and a lock that takes the rest of the runtime from an index."""
    _fill(lane, wheels, None, out)


def write_bundle(
    *, lane: Lane, wheels: Sequence[Path], runtime: Sequence[Path] = (), out: Path
) -> None:
    """Write the built wheels, the rest of the runtime, and a lock that needs no index."""
    with atomic.scratch_beside(out / _REQUIREMENTS) as scratch:
        fixed = [_with_fixed_tags(path, scratch / path.name, lane.cpu) for path in runtime]
        _fill(lane, [*filter(None, fixed), *wheels], {path.name: path for path in runtime}, out)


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


def earlier_wheels(folder: Path) -> list[Path]:
    """List the wheels of an earlier bundle in a folder, and refuse to overwrite a user's files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give -o the folder to write the bundle into.")
    attestation.require_replaceable(folder)
    if not (folder / _REQUIREMENTS).exists():
        return []
    text = decode((folder / _REQUIREMENTS).read_bytes())
    if _HEADING not in text.partition("\n")[0]:
        raise InputError(f"{folder} has a {_REQUIREMENTS} of yours. Give -o another folder.")
    listed = set(re.findall(r"^([\w.-]+)==(\S+)", text, re.M))
    named = ((path, path.name.split("-")) for path in folder.glob("*-*.whl"))
    return [
        path for path, (name, version, *_) in named if (canonical_name(name), version) in listed
    ]


def _fill(
    lane: Lane, wheels: Sequence[Path], runtime: Mapping[str, Path] | None, folder: Path
) -> None:
    """Write the wheels, the SBOM, the provenance and, last, the requirements file."""
    earlier = earlier_wheels(folder)
    pins = {pin.name: pin for pin in lane.runtime}
    for wheel in wheels:
        pin = Pin.of_wheel(wheel.name)
        require_needs(wheel, lane)
        pins[pin.name] = pin._replace(sha256=sha256_of(wheel))
    files = {**(runtime or {}), **{wheel.name: wheel for wheel in wheels}}
    files = {pin.file: files[pin.file] for pin in pins.values() if pin.file in files}
    requirements = _requirements(lane, pins, is_whole=runtime is not None)
    built = {wheel.name for wheel in wheels}
    subjects = {pin.file: pin.sha256 for pin in pins.values() if pin.file in built}
    subjects[_REQUIREMENTS] = hashlib.sha256(requirements).hexdigest()
    kind = "wheelhouse" if runtime is None else "bundle"
    documents = attestation.documents(
        str(lane.release), subjects, lane.target, lane.runtime, wheels, kind
    )
    for name, source in files.items():
        link_or_copy(source, folder / name)
    for name, data in documents.items():
        atomic.write_bytes(folder / name, data)
    # Only now does the folder stand for the new wheels, so the old ones are safe to remove.
    atomic.write_bytes(folder / _REQUIREMENTS, requirements)
    for path in earlier:
        if path.name not in files:
            path.unlink()


def _requirements(lane: Lane, pins: Mapping[str, Pin], is_whole: bool) -> bytes:
    """Render requirements.txt, with a hash for every package."""
    lines = [
        f"# {lane.release} {_HEADING} {lane.target}.",
        "# Install with: pip install -r requirements.txt",
        "# Or, in this folder: uv pip install --compile-bytecode -r requirements.txt",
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


def link_or_copy(source: Path, target: Path) -> None:
    """Put a hard link to a file at `target`, or a copy if it is on another file system."""
    if target.exists() and target.samefile(source):
        return
    with atomic.replacing(target) as scratch:
        try:
            os.link(source.resolve(), scratch)
        except OSError:  # Another file system.
            shutil.copyfile(source, scratch)
