"""Puts layers together as an OCI layout, whose blobs are links to them."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import atomic
from enginekiln.base.decompressing import compression_of
from enginekiln.base.derived import size_and_mtime
from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.lane import Release
from enginekiln.lanes.target import Target
from enginekiln.oci.image import Blob, Image, architecture
from enginekiln.steps import attestation
from enginekiln.steps.image.layer import TIME_AS_TEXT, Layer, LayerKind, LayerSet

_TYPES = "application/vnd.oci.image."
_BLOBS = "blobs/sha256"
_OWN_FILES = {
    "blobs",
    "index.json",
    "manifest.json",
    "oci-layout",
    "provenance.json",
    "sbom.cdx.json",
}


class ImageContents(NamedTuple):
    name: str  # The lane's, or the engine's.
    release: Release
    target: Target
    parts: Sequence[LayerSet]
    pins: Sequence[Pin]  # Beyond the parts' own.
    settings: Fields
    base: Image | None = None

    @property
    def tag(self) -> str:
        """What `docker load` calls it. No registry answers to that name."""
        return f"localhost/{self.name.strip('_')}:{format_archs(self.target.archs, '-')}"

    @property
    def layers(self) -> list[Layer]:
        def order(layer: Layer) -> tuple[object, ...]:
            is_engines = layer.package == self.release.wheel.name
            return min(layer.stage, LayerKind.COMPILED), is_engines, layer.package, layer.stage

        return sorted((layer for part in self.parts for layer in part.layers), key=order)


def require_replaceable(folder: Path) -> None:
    """The whole folder is replaced, so it may hold nothing but an image of ours."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give -o the folder to write the image into.")
    if not (names := set(os.listdir(folder)) if folder.exists() else set()):
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (
            names == _OWN_FILES
            and len(json.loads((folder / "index.json").read_bytes())["manifests"]) == 1
        ):
            attestation.require_replaceable(folder)
            return
    raise InputError(f"{folder} holds more than an image from enginekiln. Give -o another folder.")


def write_layout(contents: ImageContents, folder: Path) -> str:
    """Gives the image's digest."""
    folder = Path(os.path.realpath(folder))
    with atomic.scratch_beside(folder) as new, atomic.scratch_beside(folder) as old:
        digest = fill(contents, new, partial(_share, folder / _BLOBS))
        require_replaceable(folder)
        with atomic.uninterrupted():
            if folder.exists():
                folder.replace(old)
            new.replace(folder)
    return digest


def fill(contents: ImageContents, folder: Path, link: Callable[[Path, Path], object]) -> str:
    """`link` puts a layer, its first argument, in the place of a blob."""
    (blobs := folder / _BLOBS).mkdir(parents=True)
    base = contents.base
    layers = [*(base.layers if base else ()), *(Blob(x.path, x.diff_id) for x in contents.layers)]
    for source in {layer.path.name: layer.path for layer in layers}.values():
        link(source.resolve(), blobs / source.name)

    def added(kind: str, fields: Fields) -> dict[str, object]:
        data = _render(fields)
        (path := blobs / hashlib.sha256(data).hexdigest()).write_bytes(data)
        return _descriptor(f"{kind}.v1+json", path)

    config = added("config", _config(contents, [layer.diff_id for layer in layers]))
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
    listed = added("manifest", manifest) | {"annotations": names, "platform": platform}
    for_docker = {
        "Config": f"{_BLOBS}/{str(config['digest']).partition(':')[2]}",
        "RepoTags": [contents.tag],
        "Layers": [f"{_BLOBS}/{layer.path.name}" for layer in layers],
    }
    index = {"schemaVersion": 2, "mediaType": f"{_TYPES}index.v1+json", "manifests": [listed]}
    for name, data in {
        **_documents(contents, digest := str(listed["digest"])),
        "oci-layout": _render({"imageLayoutVersion": "1.0.0"}),
        "manifest.json": _render([for_docker]),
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
    steps = (f"enginekiln: {layer.stage.name.lower()} {layer.package}" for layer in contents.layers)
    history = [{"created": TIME_AS_TEXT, "created_by": step.strip()} for step in steps]
    return {
        "created": TIME_AS_TEXT,
        **{key: base[key] for key in ("created", "variant") if key in base},
        "architecture": architecture(contents.target.cpu),
        "os": "linux",
        "config": contents.settings,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        # A history must account for every layer, or be left out.
        **(
            {"history": [*base["history"], *history]}
            if base.get("history") or not contents.base
            else {}
        ),
    }


def _documents(contents: ImageContents, digest: str) -> Mapping[str, bytes]:
    built = {path: sha256 for part in contents.parts for path, sha256 in part.built.items()}
    return attestation.documents(
        str(contents.release),
        {contents.name: digest.partition(":")[2]},
        contents.target,
        [*contents.pins, *(pin for part in contents.parts for pin in part.pins)],
        list(built),
        "image",
        contents.base and (contents.base.name, contents.base.sha256),
        hashes={path.name: sha256 for path, sha256 in built.items()},
    )


def _share(earlier_blobs: Path, source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, where only the first build pays for a copy.
        earlier = earlier_blobs / target.name
        if earlier.is_file() and size_and_mtime(earlier) == size_and_mtime(source):
            with suppress(OSError):
                return os.link(earlier, target)
        shutil.copy2(source, target)
