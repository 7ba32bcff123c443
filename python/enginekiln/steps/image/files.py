"""The steps that add to the folders of an image's system: links, and the declared files.

The system is a base image or our own layer. Its folders keep their modes, and the links among them
are followed, because a folder in a later layer would replace them.
"""

import json
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.fetch.toolchains import find_program
from enginekiln.lanes.target import Target
from enginekiln.oci.filesystem import USUAL_PATH, Filesystem
from enginekiln.oci.image import Blob, Image, architecture
from enginekiln.oci.listing import FOLDER
from enginekiln.steps.image.installing import PREFIX
from enginekiln.steps.image.layer import (
    Entry,
    LayerFiles,
    LayerKind,
    LayerSet,
    folders_of,
    write_layer_set,
)
from enginekiln.steps.image.settings import library, open_base
from enginekiln.steps.image.system import MODELS, WORLD_WRITABLE, WRITABLE_FOLDERS
from enginekiln.wheels.archive import Member

# Where Debian and Red Hat keep the certificates. Rust's and Go's clients look in both places.
_CERTIFICATES = ("etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt")


def pack_files(
    *,
    listing: Path,
    contents: Sequence[Path],
    system: Path | None = None,
    base: str = "",
    base_sha256: str = "",
    target: Target,
    out: Path,
) -> None:
    """Write a layer. `listing` has each file's path, mode, link, owner and index in `contents`."""
    lower = _system(system, base, base_sha256, target.cpu)
    files: LayerFiles = {}
    for path, mode, link, owner, index in json.loads(listing.read_bytes()):
        content = None if index is None else Member.compress("", contents[index].read_bytes())
        real = _real(lower, path) if content or link else lower.real(path)
        if content and lower.names_in(real):
            raise InputError(f"the image has a folder at {path}. Give the file's whole path.")
        files[real] = Entry(mode, content, link, owner)
    for path in filter(lower.is_file, folders_of(files) - files.keys()):
        raise InputError(f"the image has a file at /{path}, so that cannot hold other files.")
    _write(lower, LayerKind.FILES, files, out)


def pack_links(
    *,
    layers: Sequence[Path],
    has_runtime: bool,
    system: Path | None = None,
    base: str = "",
    base_sha256: str = "",
    target: Target,
    out: Path,
) -> None:
    """Link the programs and libraries that our `layers` offer into the system, where it lacks them.

    Unlike a change to PATH or LD_LIBRARY_PATH, this hides nothing that a base has.
    """
    lower = _system(system, base, base_sha256, target.cpu)
    offered = [path for folder in layers for path in LayerSet.read(folder).offered]
    links = dict(_offered_links(lower, offered))
    if "usr/bin/bash" in links or lower.is_file("bin/bash"):
        links["bin/sh"] = links.get("usr/bin/bash", "bin/bash")
    if has_runtime:
        links["root/.cache/huggingface"] = MODELS
        if not any(map(lower.is_file, _CERTIFICATES)):
            links[_CERTIFICATES[0]] = f"{PREFIX}/ssl/cacert.pem"
    files = {
        real: Entry.link_to(f"/{source}")
        for path, source in links.items()
        if (real := _real(lower, path)) != source and not lower.node(path)
    }
    _write(lower, LayerKind.LINKS, files, out)


def _offered_links(lower: Filesystem, offered: Sequence[str]) -> Iterator[tuple[str, str]]:
    # Debian's loader reads /usr/lib after its own folders, and Red Hat's reads only /usr/lib64.
    libraries = "usr/lib64" if "lib64" in (library(lower, "libc.so.6") or "") else "usr/lib"
    for source in offered:
        folder, name = posixpath.split(source)
        if folder.endswith("/lib"):
            yield f"{libraries}/{name}", source
        elif not any(lower.is_file(f"{each}/{name}") for each in USUAL_PATH.split(":")):
            yield f"usr/bin/{name}", source


def _system(own: Path | None, base: str, base_sha256: str, cpu: str) -> Filesystem:
    if not own:
        return open_base(base, base_sha256, cpu)
    blobs = tuple(Blob(layer.path, layer.diff_id) for layer in LayerSet.read(own).layers)
    config = {"architecture": architecture(cpu)}
    return Filesystem(Image("the system", True, "", config, blobs, find_program))


def _real(lower: Filesystem, path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(lower.real(folder), name)


def _write(lower: Filesystem, kind: LayerKind, files: LayerFiles, out: Path) -> None:
    def folder_at(path: str) -> Entry:
        if (node := lower.node(path)) and node.item.kind == FOLDER:
            return Entry(node.item.mode, owner=node.item.owner)
        return WORLD_WRITABLE if path in WRITABLE_FOLDERS else Entry()

    write_layer_set(out, {kind: files}, folder_at=folder_at)
