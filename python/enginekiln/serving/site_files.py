"""Reads and changes the files of one installed package, by its RECORD."""

import csv
import hashlib
import io
import marshal
import os
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.serving.environment import Environment
from enginekiln.steps.image import compile_sources
from enginekiln.wheels.wheel import Row, Wheel

_FILES_PER_PROCESS = 500
# What an installer adds to a package's .dist-info folder.
_INSTALLERS_OWN = ("INSTALLER", "REQUESTED")


def read_record(site: Path, dist_info: str) -> dict[str, Row]:
    """Read an installed package's RECORD, less its bytecode. Paths are relative to `site`."""
    with suppress(FileNotFoundError):
        text = decode((site / dist_info / "RECORD").read_bytes())
        rows = (row for row in csv.reader(io.StringIO(text, newline="")) if len(row) == 3)
        return {path: Row(digest, size) for path, digest, size in rows if "__pycache__" not in path}
    return {}


def status(site: Path, paths: Iterable[str]) -> str:
    """Hash the files' sizes, times and modes. Return "" if one is missing."""
    try:
        found = [os.stat(f"{site}/{path}") for path in paths]
    except (FileNotFoundError, NotADirectoryError):
        return ""
    facts = [(each.st_size, each.st_mtime_ns, each.st_mode) for each in found]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def edited(site: Path, record: dict[str, Row]) -> list[str]:
    """List the files that are missing, or are not as RECORD has them."""

    def differs(path: str) -> bool:
        return not (site / path).is_file() or Row.of((site / path).read_bytes()) != record[path]

    return [path for path, row in record.items() if row.digest and differs(path)]


def remove(site: Path, paths: Iterable[str]) -> None:
    """Remove files with their bytecode, and then each folder that this leaves empty."""
    stems: dict[Path, set[str]] = {}
    for path in (site / name for name in paths):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            path.unlink()
        stems.setdefault(path.parent, set()).update([path.stem] if path.suffix == ".py" else [])
    for folder in sorted(stems, reverse=True):
        for cached in (folder / "__pycache__").glob("*.pyc"):
            if cached.name.rpartition(".cpython-")[0] in stems[folder]:
                cached.unlink()
        with suppress(OSError):
            (folder / "__pycache__").rmdir()
        with suppress(OSError):
            for empty in (folder, *folder.parents):
                if empty == site or ".." in empty.relative_to(site).parts:
                    break
                empty.rmdir()


def can_update(wheel: Wheel, dist_info: str, record: dict[str, Row]) -> bool:
    """Say whether a wheel differs from the installed one only in files that are simply copied."""
    launchers = record.get(f"{dist_info}/entry_points.txt")
    has_data = any(name.partition("/")[0].endswith(".data") for name in wheel.names)
    return not has_data and launchers == wheel.record.get(f"{wheel.dist_info}/entry_points.txt")


def update(
    site: Path, wheel: Wheel, dist_info: str, record: dict[str, Row], damaged: Collection[str]
) -> list[str]:
    """Turn an installed package into this wheel, and return the files that had to be written."""
    rows = {name: wheel.row(name) for name in wheel.names if "__pycache__" not in name}
    rows[record_path := f"{wheel.dist_info}/RECORD"] = Row("", "")

    def is_current(name: str) -> bool:
        if name in damaged or record.get(name) != rows[name]:
            return False
        return bool(os.stat(f"{site}/{name}").st_mode & 0o100) == wheel.is_executable(name)

    stale = [name for name in rows if name != record_path and not is_current(name)]
    contents = {name: wheel.read(name) for name in stale}
    added = {path: row for path, row in record.items() if path.startswith("../")}  # Launchers.
    for name in _INSTALLERS_OWN:
        if (old := f"{dist_info}/{name}") in record and (site / old).exists():
            added[new := f"{wheel.dist_info}/{name}"] = record[old]
            contents[new] = bytearray((site / old).read_bytes())
    listing = io.StringIO()
    listed = sorted((path, *row) for path, row in (rows | added).items())
    csv.writer(listing, lineterminator="\n").writerows(listed)
    contents[record_path] = bytearray(encode(listing.getvalue()))
    # Each file gets a new inode, because a running process may have mapped the old one.
    remove(site, {*contents, *(record.keys() - rows.keys() - added.keys())})
    for name, data in contents.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        mode = 0o777 if name in wheel and wheel.is_executable(name) else 0o666
        with open(os.open(site / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
    return [name for name in stale if not name.startswith(wheel.dist_info)]


def bytecode_paths(site: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return the path of the bytecode for each Python file among `paths`, relative to `site`."""
    tag = site.parent.name.replace("python", "cpython-").replace(".", "")
    sources = (path for path in paths if path.endswith(".py") and not path.startswith("../"))
    return {path: re.sub(r"([^/]*)py$", rf"__pycache__/\1{tag}.pyc", path) for path in sources}


def compile_bytecode(environment: Environment, paths: Iterable[str]) -> None:
    """Write the bytecode of the Python files among `paths`.

    It is of the kind that Python checks by its source's hash. A check by time and size would miss
    a second edit within one second.
    """
    site = environment.site
    sources = sorted(targets := bytecode_paths(site, paths))

    def compile_batch(start: int) -> None:
        batch = sources[start : start + _FILES_PER_PROCESS]
        given = marshal.dumps([(str(site / path), (site / path).read_bytes()) for path in batch])
        command: processes.Command = [environment.python, "-ISB", compile_sources.__file__]
        if (done := processes.run(command, stdin=given)).returncode:
            raise InputError(f"{environment.python} does not run: {decode(done.stderr).strip()}")
        for path, code in zip(batch, marshal.loads(done.stdout), strict=True):
            if code:
                (cached := site / targets[path]).parent.mkdir(exist_ok=True)
                cached.unlink(missing_ok=True)
                cached.write_bytes(code)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_batch, range(0, len(sources), _FILES_PER_PROCESS)))
