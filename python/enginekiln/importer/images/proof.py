"""Compares the image's Python packages, file by file, with what the lane now builds."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from enginekiln.engines.engine import SITE, Role
from enginekiln.gpu.backend import Backend
from enginekiln.gpu.elf import is_library
from enginekiln.importer.images.binaries import compare_libraries
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.patches import BACKUP, PatchImport
from enginekiln.importer.images.report import Difference
from enginekiln.importer.images.runtime import Provided, is_same_release


def package_differences(
    image: BuiltImage, runtime: Mapping[str, Provided], refusals: Mapping[str, str]
) -> Iterator[Difference]:
    """List the packages that only one side has, or that the two have in other versions."""
    theirs, changed = image.environment.packages, {*refusals, *image.removed_packages}
    for name in sorted({*theirs, *runtime} - {""}):
        there, here = theirs.get(name), runtime.get(name)
        if there and here and there.version == here.version and name not in refusals:
            continue
        versions = [each.version if each else "none" for each in (there, here)]
        how = "the image has {}, and ours has {}".format(*versions)
        how += f", because {refusals[name]}" if name in refusals else ""
        is_own = name in changed or bool(there and image.is_installed_by_a_step(there))
        yield Difference("package", name, how, not is_own)


def file_differences(
    image: BuiltImage, runtime: Mapping[str, Provided], patches: PatchImport, backend: Backend
) -> Iterator[Difference]:
    """List the files that differ. A package in another version is not compared."""
    theirs, engine = image.environment, image.environment.engine.name
    compared = {"", engine} | {
        name
        for name, package in theirs.packages.items()
        if name in runtime and is_same_release(package.version, runtime[name].version)
    }
    ours, owners, patched = _our_files(runtime, patches, compared)
    source, libraries = patches.series[engine].tree.source, []
    loose: dict[tuple[str, bool], int] = defaultdict(int)
    for name in sorted({*ours, *(n for n, file in theirs.files.items() if file.owner in compared)}):
        file, hashes = theirs.files.get(name), ours.get(name, set())
        reason = patches.left_out.get(name)
        if (file and file.sha256 in hashes) or (reason == BACKUP and not name.endswith(".py")):
            continue
        path = file.path if file else theirs.path_of(owners[name] or engine, name)
        in_base = image.is_bases(path) and name not in patched
        if file and not (hashes or file.owner or reason):
            loose[name.partition("/")[0], in_base] += 1
        elif file and is_library(name) and name in source.wheel:
            libraries.append(name)
        else:
            how = (
                "it differs"
                if file and hashes
                else f"only {'the image' if file else 'ours'} has it"
            )
            reason = reason or (name in patched and "the lane's own patches change it") or None
            kind = "binary" if is_library(name) else "python"
            yield Difference(kind, name, f"{how}, because {reason}" if reason else how, in_base)
    for (top, in_base), count in loose.items():
        how = f"only the image has it, with {count} files that belong to no wheel"
        yield Difference("python", top, how, in_base)
    yield from compare_libraries(image, source, libraries, backend)


def _our_files(
    runtime: Mapping[str, Provided], patches: PatchImport, compared: Collection[str]
) -> tuple[dict[str, set[str]], dict[str, str], set[str]]:
    """Return each file's possible hashes and its package, and the files that patches change."""
    hashes: dict[str, set[str]] = defaultdict(set)
    owners, patched = {}, set()
    for package in (package for package in compared if package in runtime):
        for name, sha256 in (runtime[package].files or {}).items():
            hashes[name].add(sha256)
            owners[name] = package
    for package, series in patches.series.items():
        source = series.tree.source
        for path, file in series.tree.changes.items() if package in compared else ():
            name = path.removeprefix(SITE)
            is_shipped = name in source.wheel or source.get(path) is None
            if is_shipped and source.engine.role(path) is Role.SHIPPED:
                hashes.pop(name, None)
                hashes |= {name: {hashlib.sha256(file.data).hexdigest()}} if file else {}
                owners[name] = package
                patched.add(name)
    return hashes, owners, patched
