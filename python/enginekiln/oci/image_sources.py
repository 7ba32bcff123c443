"""Gets manifests and blobs from where an image is stored: a registry, a store or a path."""

import hashlib
import json
import os
import posixpath
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.decompressing import DAMAGE_ERRORS, open_tar
from enginekiln.base.derived import cached, sha256_of, size_and_mtime
from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.processes import FindProgram
from enginekiln.base.reporting import detail, note, say
from enginekiln.base.text import encode
from enginekiln.oci import blobs, registry, stores

_DOCKER_MANIFEST = "manifest.json"


class ImageSource(NamedTuple):
    """A place that stores images. `blob` and `manifest` return a cached file by its digest."""

    name: str  # A path, or a registry's repository.
    top_manifest: bytes  # An image's manifest, or an index of manifests.
    blob: Callable[[str], Path]
    manifest: Callable[[str], Path]
    tag: str = ""  # Chooses one of the images in an index.
    is_local: bool = True


def image_source_of(reference: str, find_program: FindProgram) -> ImageSource:
    """Open the source that a reference names. A path may end in `:TAG`."""
    if os.path.exists(reference):
        return _on_disk(Path(os.path.abspath(reference)), "", find_program)
    if _is_tagged_path(reference):
        path, _, tag = reference.rpartition(":")
        return _on_disk(Path(os.path.abspath(path)), tag, find_program)
    if stores.is_in_a_store(reference):
        return _in_store(reference, find_program)
    if reference.startswith(("/", ".")) or reference.endswith((".tar", ".gz", ".tgz", ".zst")):
        raise InputError(f"there is no image {reference}. Check the path.")
    return _in_registry(reference, find_program)


def _is_tagged_path(reference: str) -> bool:
    path = reference.rpartition(":")[0]
    return os.path.isfile(path) or os.path.isfile(f"{path}/oci-layout")


def preferring_stores(reference: str) -> str:
    """Resolve a bare name as `docker run` does: an image in a store comes before a registry's."""
    is_path = os.path.exists(reference) or _is_tagged_path(reference)
    if is_path or stores.is_in_a_store(reference) or not registry.is_a_name(reference):
        return reference
    return stores.found_in_stores(reference) or reference


def _in_store(reference: str, find_program: FindProgram) -> ImageSource:
    found_id = stores.image_id(reference)

    def unpack(layout: Path) -> None:
        say(f"Reading {reference}")
        with atomic.scratch_beside(blobs.cache_path("saved")) as archive:
            stores.save(reference, found_id, archive)
            _unpack_checked(archive, layout, find_program)

    layout = cached(blobs.cache_path(f"archive-{found_id[:32]}"), unpack, size_and_mtime)
    return _in_layout(reference, layout, os.link)._replace(is_local=False)


def _in_registry(reference: str, find_program: FindProgram) -> ImageSource:
    parts = registry.parse(reference)
    name = parts["repository"]

    def get(kind: str, digest: str) -> Path:
        def download(path: Path) -> None:
            (say if kind == "blob" else detail)(f"Downloading {digest[:19]} of {name}")
            with path.open("wb") as out:
                registry.get(kind, f"{name}@{digest}", find_program, out)

        return blobs.blob(digest, download, name)

    if not (digest := parts["digest"]):
        found = registry.get("manifest", reference, find_program)
        digest = f"sha256:{hashlib.sha256(found).hexdigest()}"
        blobs.blob(digest, lambda path: path.write_bytes(found), name)
        note(f"a tag can move. To get this image again, name it {name}@{digest}")
    blob, manifest = partial(get, "blob"), partial(get, "manifest")
    return ImageSource(name, manifest(digest).read_bytes(), blob, manifest, is_local=False)


def _on_disk(path: Path, tag: str, find_program: FindProgram) -> ImageSource:
    # A user's layout is copied, because a hard link would let later edits into the cache.
    if path.is_dir():
        return _in_layout(str(path), path, shutil.copyfile, tag)
    return _in_layout(str(path), _cached_layout(path, find_program), os.link, tag)


def _in_layout(
    name: str, layout: Path, transfer: Callable[[Path, Path], object], tag: str = ""
) -> ImageSource:
    def copy(digest: str, out: Path) -> None:
        if not (source := layout / "blobs/sha256" / blobs.hex_of(digest)).is_file():
            raise blobs.damaged(name, f"it has no blob {digest}")
        transfer(source, out)

    def blob(digest: str) -> Path:
        return blobs.blob(digest, partial(copy, digest), name)

    if not (layout / "index.json").is_file():
        raise InputError(
            f"{name} holds no image. Name an OCI layout, or a file from `docker save`."
        )
    return ImageSource(name, (layout / "index.json").read_bytes(), blob, blob, tag)


def _cached_layout(archive: Path, find_program: FindProgram) -> Path:
    """Unpack an archive into the cache, once for each version of the file."""
    status = archive.stat()
    key = hashlib.sha256(encode(f"{archive} {size_and_mtime(archive)} {status.st_ctime_ns}"))

    def unpack(layout: Path) -> None:
        say(f"Reading {archive}")
        _unpack_checked(archive, layout, find_program)

    return cached(blobs.cache_path(f"archive-{key.hexdigest()[:32]}"), unpack, size_and_mtime)


def _unpack_checked(archive: Path, layout: Path, find_program: FindProgram) -> None:
    try:
        _unpack(archive, layout, find_program)
    except (*DAMAGE_ERRORS, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{archive} is damaged, or no image's archive: {error}. Save it again."
        ) from None


def _unpack(archive: Path, layout: Path, find_program: FindProgram) -> None:
    """Unpack an archive as an OCI layout.

    Each file is named by its hash, so a member's name can never lead outside the folder.
    """
    (folder := layout / "blobs/sha256").mkdir(parents=True)
    files: dict[str, Path] = {}
    links = {}
    with archive.open("rb") as raw, open_tar(raw, find_program) as tar:
        for member in tar:
            name = posixpath.normpath(member.name)
            if member.issym():
                links[name] = posixpath.join(posixpath.dirname(name), member.linkname)
            elif member.isfile() and (source := tar.extractfile(member)):
                with (layout / "next").open("wb") as out:
                    shutil.copyfileobj(source, out, 1 << 20)
                files[name] = (layout / "next").replace(folder / sha256_of(layout / "next"))
    files |= {name: files[posixpath.normpath(target)] for name, target in links.items()}
    if "index.json" in files:
        shutil.copyfile(files["index.json"], layout / "index.json")
    elif _DOCKER_MANIFEST in files:
        images = json.loads(files[_DOCKER_MANIFEST].read_bytes())
        listed = [_convert_docker_entry(image, files, folder) for image in images]
        (layout / "index.json").write_text(json.dumps({"manifests": listed}))


def _convert_docker_entry(image: Fields, files: dict[str, Path], folder: Path) -> Fields:
    """Write the OCI manifest that `docker save` left out before version 25."""

    def descriptor(name: str) -> Fields:
        return {"digest": f"sha256:{files[posixpath.normpath(name)].name}"}

    manifest = {
        "config": descriptor(image["Config"]),
        "layers": [*map(descriptor, image["Layers"])],
    }
    data = json.dumps(manifest).encode()
    (folder / (digest := hashlib.sha256(data).hexdigest())).write_bytes(data)
    name = next(iter(image.get("RepoTags") or ()), "")
    return {"digest": f"sha256:{digest}", "annotations": {"io.containerd.image.name": name}}
