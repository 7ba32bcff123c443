"""One image for one CPU, pinned by its manifest's digest."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.document import Fields
from enginekiln.base.errors import InputError
from enginekiln.base.processes import FindProgram
from enginekiln.oci import blobs
from enginekiln.oci.image_sources import ImageSource, image_source_of

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_NAMES = ("org.opencontainers.image.ref.name", "io.containerd.image.name")


class Blob(NamedTuple):
    """A layer, in the cache."""

    path: Path  # Its name is its hash.
    diff_id: str  # The digest of its tar file.


class Image(NamedTuple):
    name: str  # Names the same image again, unless it is a path that has changed.
    is_local: bool
    sha256: str
    config: Fields
    layers: tuple[Blob, ...]
    find_program: FindProgram

    @property
    def cpu(self) -> str:
        own = str(self.config["architecture"])
        return next((cpu for cpu, name in _ARCHITECTURES.items() if name == own), own)

    @property
    def variables(self) -> dict[str, str]:
        lines = (self.config.get("config") or {}).get("Env") or ()
        return {name: value for name, _, value in (line.partition("=") for line in lines)}


def architecture(cpu: str) -> str:
    """As images name it."""
    return _ARCHITECTURES.get(cpu, cpu)


def open_image(reference: str, cpu: str, find_program: FindProgram) -> Image:
    """The CPU chooses among several. Its blobs are then all in the cache."""
    holder = image_source_of(reference, find_program)
    try:
        return _read(holder, cpu, find_program)
    except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"a manifest lacks {error}" if isinstance(error, KeyError) else error
        raise blobs.damaged(reference, cause) from None


def _read(holder: ImageSource, cpu: str, find_program: FindProgram) -> Image:
    data = _manifest(holder, holder.first, cpu, holder.tag)
    sha256, manifest = hashlib.sha256(data).hexdigest(), json.loads(data)
    config = json.loads(holder.blob(manifest["config"]["digest"]).read_bytes())
    diff_ids = config["rootfs"]["diff_ids"]
    if len(diff_ids) != len(manifest["layers"]):
        raise ValueError("its configuration lists other layers than its manifest")
    layers = tuple(
        Blob(holder.blob(layer["digest"]), f"sha256:{blobs.hex_of(diff_id)}")
        for layer, diff_id in zip(manifest["layers"], diff_ids, strict=True)
    )
    ending = (holder.tag and f":{holder.tag}") if holder.is_local else f"@sha256:{sha256}"
    image = Image(holder.name + ending, holder.is_local, sha256, config, layers, find_program)
    if config["os"] != "linux":
        raise InputError(f"{image.name} is for {config['os']} on {image.cpu}. Name one for Linux.")
    return image


def _manifest(holder: ImageSource, data: bytes, cpu: str, tag: str = "") -> bytes:
    if "manifests" not in (fields := json.loads(data)):
        return data
    # Beside the images, BuildKit lists their attestations.
    listed = [entry for entry in fields["manifests"] if _platform(entry) != "unknown/unknown"]
    tagged = [entry for entry in listed if not tag or tag in _tags(entry)]
    fitting = [entry for entry in tagged if _platform(entry) in ("", f"linux/{architecture(cpu)}")]
    digests = {entry["digest"] for entry in (tagged if len(tagged) == 1 else fitting)}
    if len(digests) == 1:
        return _manifest(holder, holder.manifest(digests.pop()).read_bytes(), cpu)
    if tagged and not fitting:
        platforms = " ".join(sorted(set(map(_platform, tagged))))
        raise InputError(f"{holder.name} is for {platforms}, and not {cpu}. Give another --cpu.")
    tags = " ".join(sorted({tag for entry in listed for tag in _tags(entry)})) or "none"
    raise InputError(
        f"{holder.name} holds {len(digests)} images{tag and f' tagged {tag}'}. "
        f"Name one as {holder.name}:TAG. Its tags: {tags}"
    )


def _platform(entry: Fields) -> str:
    return "{os}/{architecture}".format(**entry["platform"]) if entry.get("platform") else ""


def _tags(entry: Fields) -> set[str]:
    names = map((entry.get("annotations") or {}).get, _NAMES)
    return {name.rpartition(":")[2] for name in names if name}
