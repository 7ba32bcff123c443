"""A folder from which stock pip or uv installs a lane in one command."""

import hashlib
import shutil
from pathlib import Path

from enginekiln.lane import Lane
from enginekiln.pin import Pin, canonical_name
from enginekiln.wheel import WheelName


def write_wheelhouse(lane: Lane, wheels: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    pins = {pin.name: pin for pin in lane.runtime}
    for wheel in wheels:
        shutil.copyfile(wheel, folder / wheel.name)
        with wheel.open("rb") as data:
            digest = hashlib.file_digest(data, "sha256").hexdigest()
        distribution, version, _ = WheelName.parse(wheel.name)
        name = canonical_name(distribution)
        pins[name] = Pin(name, version, wheel.name, digest)
    lines = [
        f"# {lane.release} and its whole runtime, for CPython {lane.python} on Linux x86_64.",
        "# Install with: pip install -r requirements.txt",
        "--find-links .",
    ]
    for name, pin in sorted(pins.items()):
        # pip 23.2 takes a package with extras for another one, which needs its own hash.
        extras = [f"{name}[{','.join(lane.extras[name])}]"] if name in lane.extras else []
        lines += [f"{form}=={pin.version} --hash=sha256:{pin.sha256}" for form in (name, *extras)]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n")
