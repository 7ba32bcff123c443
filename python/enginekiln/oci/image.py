"""Opens a container image: chooses its manifest for a CPU, and fetches its config and layers."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.processes import FindProgram
from enginekiln.oci import blobs, stores
from enginekiln.oci.image_sources import ImageSource, image_source_of

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")


class Blob(NamedTuple):
    """A layer's file in the cache."""

    path: Path  # The file's name is its sha256.
    diff_id: str  # The digest of the uncompressed tar file.


class Image(NamedTuple):
    name: str  # What opens the image again: a path, a name in a store, or a name with a digest.
    is_local: bool
    sha256: str  # Of its manifest.
    config: Fields
    layers: tuple[Blob, ...]
    find_program: FindProgram

    @property
    def cpu(self) -> str:
        arch = str(self.config["architecture"])
        return next((cpu for cpu, name in _ARCHITECTURES.items() if name == arch), arch)

    @property
    def settings(self) -> Fields:
        """The section of its config that says how a container starts."""
        return self.config.get("config") or {}

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the image sets."""
        lines = self.settings.get("Env") or ()
        return {name: value for name, _, value in (line.partition("=") for line in lines)}


def architecture(cpu: str) -> str:
    """Return a CPU's name in images, such as amd64 for x86_64."""
    return _ARCHITECTURES.get(cpu, cpu)


def open_image(reference: str, cpu: str, find_program: FindProgram) -> Image:
    """Open an image by its path or its name in a registry, and cache all of its blobs."""
    source = image_source_of(reference, find_program)
    try:
        return _read(source, cpu, find_program)
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a manifest lacks {error}" if isinstance(error, KeyError) else error
        raise blobs.damaged(reference, cause) from None


def _read(source: ImageSource, cpu: str, find_program: FindProgram) -> Image:
    data = _choose_manifest(source, source.top_manifest, cpu, source.tag)
    sha256, manifest = hashlib.sha256(data).hexdigest(), json.loads(data)
    config = json.loads(source.blob(manifest["config"]["digest"]).read_bytes())
    diff_ids = config["rootfs"]["diff_ids"]
    if len(diff_ids) != len(manifest["layers"]):
        raise ValueError("its configuration lists other layers than its manifest")
    layers = tuple(
        Blob(source.blob(layer["digest"]), f"sha256:{blobs.hex_of(diff_id)}")
        for layer, diff_id in zip(manifest["layers"], diff_ids, strict=True)
    )
    is_in_a_registry = not (source.is_local or stores.is_in_a_store(source.name))
    suffix = f"@sha256:{sha256}" if is_in_a_registry else source.tag and f":{source.tag}"
    image = Image(source.name + suffix, source.is_local, sha256, config, layers, find_program)
    if config["os"] != "linux":
        raise InputError(f"{image.name} is for {config['os']} on {image.cpu}. Name one for Linux.")
    return image


def _choose_manifest(source: ImageSource, data: bytes, cpu: str, tag: str = "") -> bytes:
    """Return a manifest as it is or, from an index, the one for this CPU and tag."""
    if "manifests" not in (fields := json.loads(data)):
        return data
    # Beside the images, BuildKit lists their attestations.
    listed = [entry for entry in fields["manifests"] if _platform(entry) != "unknown/unknown"]
    tagged = [entry for entry in listed if not tag or tag in _tags(entry)]
    for_cpu = [entry for entry in tagged if _platform(entry) in ("", f"linux/{architecture(cpu)}")]
    digests = {entry["digest"] for entry in (tagged if len(tagged) == 1 else for_cpu)}
    if len(digests) == 1:
        return _choose_manifest(source, source.manifest(digests.pop()).read_bytes(), cpu)
    if tagged and not for_cpu:
        platforms = " ".join(sorted(set(map(_platform, tagged))))
        raise InputError(f"{source.name} is for {platforms}, and not {cpu}. Give another --cpu.")
    tags = " ".join(sorted({tag for entry in listed for tag in _tags(entry)})) or "none"
    raise InputError(
        f"{source.name} holds {len(digests)} images{tag and f' tagged {tag}'}. "
        f"Name one as {source.name}:TAG. Its tags: {tags}"
    )


def _platform(entry: Fields) -> str:
    return "{os}/{architecture}".format(**entry["platform"]) if entry.get("platform") else ""


def _tags(entry: Fields) -> set[str]:
    names = map((entry.get("annotations") or {}).get, _NAME_ANNOTATIONS)
    return {name.rpartition(":")[2] for name in names if name}
