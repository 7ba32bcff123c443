"""The steps that pack prebuilt modules and caches where their package will find them."""

import json
from collections.abc import Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.engines import embedded
from enginekiln.engines.embedded import kernel_cache
from enginekiln.lanes.target import Target
from enginekiln.steps.audit import compiled_findings
from enginekiln.steps.overlay import OVERLAY, Overlay
from enginekiln.steps.prebuilt.describing import Module
from enginekiln.wheels.wheel import Recorded, Wheel, WheelName, write_new_wheel

_METADATA = """\
Metadata-Version: 2.1
Name: {0.distribution}
Version: {0.version}
Summary: What the engine would work out at start-up
"""


def _built(modules: Sequence[Path], libraries: Sequence[Path]) -> list[tuple[Module, bytes]]:
    """Pair the description of each module with its library."""
    pairs = zip(modules, libraries, strict=True)
    return [(Module.read(module), library.read_bytes()) for module, library in pairs]


def pack_overlay(
    *,
    modules: Sequence[Path] = (),
    libraries: Sequence[Path] = (),
    checks: Sequence[Path] = (),
    out: Path,
) -> None:
    """Write modules as an overlay for their package's wheel, which also holds their sources.

    `checks` are empty files. They only make this step wait for those that may refuse the build.
    """
    del checks
    built = _built(modules, libraries)
    files = {each.library: Recorded.compress(each.library, data, True) for each, data in built}
    Overlay(dict(files)).write(out / OVERLAY)


def pack_wheel(
    *,
    modules: Sequence[Path] = (),
    libraries: Sequence[Path] = (),
    checks: Sequence[Path] = (),
    lookup: str,
    target: Target,
    file: str,
    out: Path,
) -> None:
    """Write modules as a separate wheel, so that an edit to their package need not wait for them.

    `lookup` names the embedded module that hands them to the package. `checks` are as above.
    """
    del checks
    built = _built(modules, libraries)
    for module, data in built:
        for finding in compiled_findings(module.library, data, target):
            raise InputError(f"{file} fails its audit: {finding}.")
    entries = {
        module.key: {"library": Path(module.library).name, "sources": module.sources}
        for module, _ in built
    }
    files = {module.library: data for module, data in built}
    _write(out / file, lookup, json.dumps(entries).encode(), files)


def merge_wheels(*, wheels: Sequence[Path], file: str, out: Path) -> None:
    """Merge the results of `pack_wheel` for several architectures, each in a subfolder."""
    name = WheelName.parse(file)
    package, index, files = name.distribution, dict[str, dict[str, object]](), {}
    for number, path in enumerate(wheels):
        with Wheel(path) as wheel:
            files[f"{package}/__init__.py"] = bytes(wheel.read(f"{package}/__init__.py"))
            for key, entry in json.loads(wheel.read(f"{package}/index.json")).items():
                library = f"{number}/{entry['library']}"
                files[f"{package}/{library}"] = bytes(wheel.read(f"{package}/{entry['library']}"))
                if index.setdefault(key, entry | {"library": library})["library"] != library:
                    raise InputError(
                        f"{package} cannot tell the architectures' builds of {entry['library']} "
                        "apart. Build a bundle for each."
                    )
    files[f"{package}/index.json"] = json.dumps(index).encode()
    write_new_wheel(out / file, files, _METADATA.format(name))


def pack_warm_cache(*, index: Path, installer: str, file: str, out: Path) -> None:
    """Write a warm cache as a wheel, with the embedded module `installer` that puts it in place."""
    _write(out / file, installer, index.read_bytes(), {})


def pack_kernel_cache(*, cache: Path, file: str, out: Path) -> None:
    """Write a wheel that installs a recipe's kernel cache beside its engine."""
    try:
        kernel_cache.read_index(cache)
    except ValueError as error:
        raise InputError(f"the kernel cache {error}. Run `enginekiln warm` again.") from None
    files = {f"{kernel_cache.FOLDER}/{cache.name}": cache.read_bytes()}
    write_new_wheel(out / file, files, _METADATA.format(WheelName.parse(file)))


def _write(path: Path, init: str, index: bytes, files: dict[str, bytes]) -> None:
    """Write a wheel of one package: the embedded module `init`, an index, and more files."""
    name = WheelName.parse(path.name)
    own = {"__init__.py": embedded.path(init).read_bytes(), "index.json": index}
    files = files | {f"{name.distribution}/{file}": data for file, data in own.items()}
    write_new_wheel(path, files, _METADATA.format(name))
