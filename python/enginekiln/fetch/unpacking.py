"""Unpacks wheels into a folder, as `pip install --target` would, but with no trace of the host.

Bazel's repository rules and slow actions run this as a single file, so it imports only the standard
library. PyPA's `installer` would refuse the files that some locked wheels share, and cannot unpack
a part of a wheel.
"""

import shutil
import sys
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _target(name: str) -> str:
    """Return a member's path in the folder. Scripts go to bin/."""
    top, _, rest = name.partition("/")
    if not top.endswith(".data"):
        return name
    scheme, _, path = rest.partition("/")
    return f"bin/{path}" if scheme == "scripts" else path


def _unpack(wheel: Path, site: Path, names: list[str]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for name in names:
            path = site / _target(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(name) as source, path.open("wb") as out:
                shutil.copyfileobj(source, out, 1 << 20)
            executable = archive.getinfo(name).external_attr >> 16 & 0o100
            path.chmod(0o755 if executable or path.parent == site / "bin" else 0o644)


def unpack(wheels: Iterable[Path], site: Path, wanted: Callable[[str], object] = bool) -> None:
    """Unpack those members of the wheels whose names pass `wanted`."""
    # Where wheels share a file, the last one wins, however the threads run.
    owners = {}
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for name in filter(wanted, archive.namelist()):
                if not {"", ".."} & set(name.split("/")):
                    owners[_target(name)] = wheel, name
    members: dict[Path, list[str]] = {}
    for wheel, name in owners.values():
        members.setdefault(wheel, []).append(name)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda wheel: _unpack(wheel, site, members[wheel]), members))


def _unpack_for_bazel(wheels: str, site: str, *prefixes: str) -> None:
    def wanted(name: str) -> bool:
        # A BUILD file would start a package and hide its folder from the glob.
        return name.startswith(prefixes or "") and not name.endswith(("/BUILD", "/BUILD.bazel"))

    unpack(sorted(Path(wheels).iterdir()), Path(site), wanted)


if __name__ == "__main__":
    _unpack_for_bazel(*sys.argv[1:])
