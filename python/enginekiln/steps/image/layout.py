"""Assembles layers into an OCI layout, which `docker load`, skopeo and crane can read."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.decompressing import compression_of
from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.sharing import link_or_copy
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.lane import Release
from enginekiln.lanes.target import Target
from enginekiln.oci.image import Blob, Image, architecture
from enginekiln.steps import attestation
from enginekiln.steps.attestation import provenance, sbom
from enginekiln.steps.image.layer import TIME_AS_TEXT, Layer, LayerKind, LayerSet

_TYPES = "application/vnd.oci.image."
_BLOBS = "blobs/sha256"
_OWN_FILES = {"blobs", "index.json", "manifest.json", "oci-layout", provenance.FILE, sbom.FILE}


class ImageContents(NamedTuple):
    """Everything that goes into an image."""

    name: str  # The lane's, or the engine's.
    release: Release
    target: Target
    layer_sets: Sequence[LayerSet]
    pins: Sequence[Pin]  # Packages for the SBOM, in addition to those of the layer sets.
    settings: Fields  # The entry point, variables and ports.
    base: Image | None = None

    @property
    def tag(self) -> str:
        """The name that `docker load` gives the image. It belongs to no real registry."""
        return f"localhost/{self.name.strip('_')}:{format_archs(self.target.archs, '-')}"

    @property
    def layers(self) -> list[Layer]:
        """Our layers in order. The engine's changes are last, as they change most often."""

        def order(layer: Layer) -> tuple[object, ...]:
            is_engine = layer.package == self.release.wheel.name
            return min(layer.kind, LayerKind.COMPILED), is_engine, layer.package, layer.kind

        return sorted((layer for each in self.layer_sets for layer in each.layers), key=order)


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything but our own image, since it is replaced whole."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give -o the folder to write the image into.")
    if not (folder.exists() and os.listdir(folder)):
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        if {str(path.relative_to(folder)) for path in folder.rglob("*")} <= _own_paths(folder):
            attestation.require_replaceable(folder)
            return
    raise InputError(f"{folder} holds more than an image from enginekiln. Give -o another folder.")


def _own_paths(folder: Path) -> set[str]:
    """List the paths of the image that the folder's provenance says we wrote there."""
    (digest,) = provenance.subjects(folder).values()
    (listed,) = json.loads((folder / "index.json").read_bytes())["manifests"]
    if listed["digest"] != f"sha256:{digest}":
        return set()
    manifest = json.loads((folder / _BLOBS / digest).read_bytes())
    blobs = [listed, manifest["config"], *manifest["layers"]]
    return {*_OWN_FILES, _BLOBS, *(f"blobs/{blob['digest'].replace(':', '/')}" for blob in blobs)}


def write_layout(contents: ImageContents, folder: Path) -> str:
    """Replace `folder` with the image's layout atomically, and return the image's digest."""
    folder = Path(os.path.realpath(folder))

    def link(layer: Path, blob: Path) -> None:
        link_or_copy(layer, blob, earlier=folder / _BLOBS / blob.name)

    with atomic.scratch_beside(folder) as new, atomic.scratch_beside(folder) as old:
        digest = fill(contents, new, link)
        require_replaceable(folder)
        with atomic.uninterrupted():
            if folder.exists():
                folder.replace(old)
            new.replace(folder)
    return digest


def fill(contents: ImageContents, folder: Path, link: Callable[[Path, Path], object]) -> str:
    """Write the layout into a new folder, and return the image's digest.

    `link(layer, blob)` must make a layer's file appear at the blob's path.
    """
    (blobs := folder / _BLOBS).mkdir(parents=True)
    base = contents.base
    layers = [*(base.layers if base else ()), *(Blob(x.path, x.diff_id) for x in contents.layers)]
    for source in {layer.path.name: layer.path for layer in layers}.values():
        link(source.resolve(), blobs / source.name)

    def add_blob(kind: str, fields: Fields) -> dict[str, object]:
        data = _render(fields)
        (path := blobs / hashlib.sha256(data).hexdigest()).write_bytes(data)
        return _descriptor(f"{kind}.v1+json", path)

    config = add_blob("config", _config(contents, [layer.diff_id for layer in layers]))
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPES}manifest.v1+json",
        "config": config,
        "layers": [_layer_descriptor(layer.path) for layer in layers],
    }
    names = {
        "org.opencontainers.image.ref.name": "latest",
        "io.containerd.image.name": contents.tag,
    }
    platform = {"architecture": architecture(contents.target.cpu), "os": "linux"}
    listed = add_blob("manifest", manifest) | {"annotations": names, "platform": platform}
    docker_manifest = {
        "Config": f"{_BLOBS}/{str(config['digest']).partition(':')[2]}",
        "RepoTags": [contents.tag],
        "Layers": [f"{_BLOBS}/{layer.path.name}" for layer in layers],
    }
    index = {"schemaVersion": 2, "mediaType": f"{_TYPES}index.v1+json", "manifests": [listed]}
    for name, data in {
        **_documents(contents, digest := str(listed["digest"])),
        "oci-layout": _render({"imageLayoutVersion": "1.0.0"}),
        "manifest.json": _render([docker_manifest]),
        "index.json": _render(index),
    }.items():
        (folder / name).write_bytes(data)
    return digest


def _render(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _descriptor(kind: str, blob: Path) -> dict[str, object]:
    return {
        "mediaType": _TYPES + kind,
        "digest": f"sha256:{blob.name}",
        "size": blob.stat().st_size,
    }


def _layer_descriptor(blob: Path) -> dict[str, object]:
    with blob.open("rb") as stream:
        return _descriptor(f"layer.v1.tar+{compression_of(stream)}".removesuffix("+"), blob)


def _config(contents: ImageContents, diff_ids: list[str]) -> Fields:
    base = contents.base.config if contents.base else {"history": []}
    steps = (f"enginekiln: {layer.kind.name.lower()} {layer.package}" for layer in contents.layers)
    history = [{"created": TIME_AS_TEXT, "created_by": step.strip()} for step in steps]
    # A history must account for every layer, so it is left out if the base has none.
    has_history = base.get("history") or not contents.base
    return {
        "created": TIME_AS_TEXT,
        **{key: base[key] for key in ("created", "variant") if key in base},
        "architecture": architecture(contents.target.cpu),
        "os": "linux",
        "config": contents.settings,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        **({"history": [*base["history"], *history]} if has_history else {}),
    }


def _documents(contents: ImageContents, digest: str) -> Mapping[str, bytes]:
    built = {path: sha256 for each in contents.layer_sets for path, sha256 in each.built.items()}
    return attestation.documents(
        str(contents.release),
        {contents.name: digest.partition(":")[2]},
        contents.target,
        [*contents.pins, *(pin for layer_set in contents.layer_sets for pin in layer_set.pins)],
        list(built),
        "image",
        contents.base and (contents.base.name, contents.base.sha256),
        hashes={path.name: sha256 for path, sha256 in built.items()},
        licenses={file: x for each in contents.layer_sets for file, x in each.licenses.items()},
    )
