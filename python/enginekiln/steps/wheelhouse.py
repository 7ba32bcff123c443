"""A folder from which stock pip or uv installs a lane in one command."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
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
from enginekiln.wheels.wheel import Wheel, WheelName, rewrite

_REQUIREMENTS = "requirements.txt"
_HEADING = "and its whole runtime, for"


def write_wheelhouse(lane: Lane, wheels: list[Path], folder: Path) -> None:
    """The built wheels. The rest of the runtime comes from the user's index."""
    _fill(lane, wheels, None, folder)


def write_bundle(lane: Lane, wheels: list[Path], runtime: Mapping[str, Path], folder: Path) -> None:
    """The built wheels, and the rest of `runtime`: the lane's pinned files by their names."""
    require_wheels(lane)
    with atomic.scratch_beside(folder / _REQUIREMENTS) as scratch:
        files = (pin.file for pin in lane.runtime if pin.file in runtime)
        mended = [_mended(runtime[file], scratch / file, lane.cpu) for file in files]
        _fill(lane, [*filter(None, mended), *wheels], runtime, folder)


def _mended(source: Path, path: Path, cpu: str) -> Path | None:
    """A copy with the tags of its name, if it has none for the CPU inside, which fails `pip check`.

    NVIDIA's cuSPARSELt for aarch64 says `sbsa` there.
    """
    if path.name.endswith("-any.whl"):
        return None
    with Wheel(source) as wheel:
        if any(installs_on(f"{tag}.whl", cpu) for tag in wheel.header_values("WHEEL", "Tag")):
            return None
        rewrite(wheel, {}, path)
    return path


def require_wheels(lane: Lane) -> None:
    for pin in lane.runtime:
        if not pin.file.endswith(".whl"):
            raise InputError(
                f"{lane.path} locks {pin.file}, which is no wheel, and so does not install "
                f"offline. Lock it anew with `enginekiln pin {lane.name} {lane.name} "
                f"--cpu {lane.cpu}`."
            )


def earlier_wheels(folder: Path) -> list[Path]:
    """Those of the bundle that is in a folder. Refuses one with the user's files in its way."""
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


def _fill(lane: Lane, wheels: list[Path], runtime: Mapping[str, Path] | None, folder: Path) -> None:
    lane.require_one_cpu()
    earlier = earlier_wheels(folder)
    pins = {pin.name: pin for pin in lane.runtime}
    for wheel in wheels:
        distribution, version, _ = WheelName.parse(wheel.name)
        name = canonical_name(distribution)
        require_needs(wheel, lane)
        pins[name] = Pin(name, version, wheel.name, sha256_of(wheel))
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
        _share(source, folder / name)
    for name, data in documents.items():
        atomic.write_bytes(folder / name, data)
    # Only now does the folder stand for the new wheels, so the old ones are safe to remove.
    atomic.write_bytes(folder / _REQUIREMENTS, requirements)
    for path in earlier:
        if path.name not in files:
            path.unlink()


def _requirements(lane: Lane, pins: Mapping[str, Pin], is_whole: bool) -> bytes:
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
    with Wheel(path) as wheel:
        described = read_manifest(wheel)
    if not (described and described.requirements):
        return
    # Seldom needed, and an action imports without bytecode.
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


def _share(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        return
    with atomic.replacing(target) as scratch:
        try:
            os.link(source.resolve(), scratch)
        except OSError:  # Another file system.
            shutil.copyfile(source, scratch)
