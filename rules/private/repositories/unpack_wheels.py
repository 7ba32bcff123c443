"""Unpacks a folder of wheels as `pip install --target` would, with nothing of the host."""

import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _target(name: str) -> str:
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


def main(wheels: Path, site: Path, prefixes: tuple[str, ...]) -> None:
    # Where wheels share a file, the last by name wins, however the threads run.
    owners = {}
    for wheel in sorted(wheels.iterdir()):
        with zipfile.ZipFile(wheel) as archive:
            for name in (n for n in archive.namelist() if n.startswith(prefixes)):
                # A BUILD file would start a package and hide its folder from the glob.
                if not name.endswith(("/", "/BUILD", "/BUILD.bazel")) and ".." not in name.split(
                    "/"
                ):
                    owners[_target(name)] = wheel, name
    members: dict[Path, list[str]] = {}
    for wheel, name in owners.values():
        members.setdefault(wheel, []).append(name)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda wheel: _unpack(wheel, site, members[wheel]), members))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), tuple(sys.argv[3:] or [""]))
