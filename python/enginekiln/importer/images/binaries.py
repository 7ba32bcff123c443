"""Compares the binaries of an engine that an image compiled with those of the lane's base."""

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from struct import error as struct_error

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.source import File, SourceTree
from enginekiln.fetch.transport import local_path
from enginekiln.gpu import elf
from enginekiln.gpu.backend import Backend
from enginekiln.importer.change import listing
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import Difference
from enginekiln.oci.filesystem import Filesystem
from enginekiln.patches.patching import Files, PatchedTree


def source_folder(image: BuiltImage, source: SourceTree) -> str | None:
    """Return the top of the checkout that the engine was installed from, if the image has it."""
    engine, record = source.engine, image.engine.record
    inside = engine.repository_path(f"{engine.package}/").removesuffix("/")
    url = str(record.direct_url.get("url"))
    folder = record.checkout
    if not folder and "dir_info" in record.direct_url and url.startswith("file:"):
        folder = posixpath.join(str(local_path(url)), engine.package).lstrip("/")
    if folder and folder.endswith(f"/{inside}") and image.files.node(folder):
        top = folder.removesuffix(f"/{inside}")
        # A copy of the package alone, as on PYTHONPATH, lies among the user's own files.
        is_repository = any(image.files.node(f"{top}/{n}") for n in (".git", "CMakeLists.txt"))
        return top if is_repository else None
    return None


def compiled_changes(image: BuiltImage, tree: PatchedTree) -> tuple[int, Files] | None:
    """Return the layer that compiled the engine, and the native sources that differed by then."""
    source, files = tree.source, image.environment.files
    layers = [
        file.node.layer
        for name, file in files.items()
        if elf.is_library(name)
        and name in source.wheel
        and file.sha256 != source.wheel.row(name).sha256
    ]
    top = source_folder(image, source)
    if not (layers and top and source.sdist and source.engine.compiles):
        return None
    layer, whole = max(layers), image.files.image
    then, changed = Filesystem(whole._replace(layers=whole.layers[: layer + 1])), {}
    for path, _ in then.walk(top):
        name = path.removeprefix(f"{top}/")
        is_native = is_cmake_source(name) and source.engine.role(name) is Role.NATIVE
        if is_native and "/__pycache__/" not in name and (node := then.file(path)):
            old = tree.get(name)
            if node.item.sha256 != (old and hashlib.sha256(old.data).hexdigest()):
                changed[name] = node
    contents = then.contents(changed.values())
    texts = {name: contents[node.item.sha256] for name, node in changed.items()}
    return layer, {name: File(data) for name, data in texts.items() if b"\0" not in data}


def compare_libraries(
    image: BuiltImage, source: SourceTree, names: list[str], backend: Backend
) -> Iterator[Difference]:
    """Say how each of these libraries differs from the one in the lane's wheel."""
    files = image.environment.files
    contents = image.files.contents(files[name].node for name in names)
    for name in names:
        theirs, ours = contents[files[name].sha256], bytes(source.wheel.read(name))
        ways = [f"it is another build, with {len(theirs):,} bytes where ours has {len(ours):,}"]
        with suppress(ValueError, IndexError, struct_error, InputError):  # It need not be ELF.
            there, here = (_architectures(data, name, backend) for data in (theirs, ours))
            if there != here:
                ways.append(f"its GPU code is for {there}, and ours is for {here}")
            exported, our_exports = _exports(theirs), _exports(ours)
            for verb, only in (("adds", exported - our_exports), ("lacks", our_exports - exported)):
                ways += [f"it {verb} the symbols {listing(sorted(only))}"] if only else []
        yield Difference("binary", name, "; ".join(ways), image.is_bases(files[name].path))


def _architectures(library: bytes, name: str, backend: Backend) -> str:
    images = (
        image for container in backend.containers(library, name) for image in container.images
    )
    return " ".join(sorted({str(image.arch) for image in images})) or "no GPU"


def _exports(library: bytes) -> set[str]:
    """List the symbols that a library defines itself. Weak ones vary with the compiler."""
    symbols = elf.symbols(library, elf.section_table(library), ".dynsym")
    return {symbol.name for symbol in symbols if symbol.section and symbol.binding == elf.STRONG}
