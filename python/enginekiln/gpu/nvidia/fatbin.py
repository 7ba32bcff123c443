"""Reads and prunes NVIDIA's fat binaries, which hold the GPU code inside a shared library.

A library has one container for each CUDA source file. A container holds one image for each
target that the file was compiled for: machine code (a cubin) or PTX.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.gpu import elf
from enginekiln.gpu.backend import Arch, Archs

_SECTIONS = (".nv_fatbin", "__nv_relfatbin")
_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<IHHQ")  # Magic, version, header size, body size.
# Kind, unused, header size, payload size, minor and major version, architecture, flags.
_IMAGE = struct.Struct("<HHIQ8xHHI8xQ")
_PTX, _CUBIN = 1, 2
_VARIANTS = ((0x100000, "a"), (0x200000, "f"))
# Tegra chips are in no family: they run no other GPU's cubins, and no other GPU runs theirs.
_TEGRA = frozenset({"sm53", "sm62", "sm72", "sm87", "sm88", "sm101"})
# CUDA 13 renamed Jetson Thor, and takes PTX under its old name too.
_RENAMED = ("sm101", "sm110")
_NOT_ZERO = re.compile(rb"[^\0]")
_ZEROS = bytes(1 << 20)


def arch_from_number(number: int) -> Arch:
    """Return the architecture that NVIDIA's tools write as a number, such as 120."""
    return Arch(*divmod(number, 10), f"sm{number}")


class Image(NamedTuple):
    """One source file's kernels, compiled for one target."""

    span: range
    kind: int
    arch: Arch
    variant: str  # "a": this architecture only; "f": its family only.
    version: tuple[int, int] = (0, 0)  # Of the PTX language, for PTX.

    @property
    def is_native(self) -> bool:
        return self.kind == _CUBIN

    def runs_on(self, gpu: Arch) -> bool:
        """Apply CUDA's compatibility rules to say whether a GPU can run this image."""
        if not (self.is_native or self.variant):
            return gpu >= self.arch
        if not self.is_native and (self.arch.name, gpu.name) == _RENAMED:
            return True
        if self.variant == "a" or _TEGRA & {gpu.name, self.arch.name}:
            return gpu == self.arch
        return gpu.major == self.arch.major and gpu >= self.arch

    def __str__(self) -> str:
        prefix = {_CUBIN: "sm", _PTX: "compute"}.get(self.kind, "ir")
        return f"{prefix}_{self.arch.major}{self.arch.minor}{self.variant}"


class Container(NamedTuple):
    """The images among which the driver chooses for one source file."""

    offset: int
    body: range
    images: tuple[Image, ...]

    def serving(self, gpu: Arch) -> list[Image]:
        """Return the cubins that a GPU can run or, if there are none, the PTX that it can."""
        runnable = [image for image in self.images if image.runs_on(gpu)]
        return [image for image in runnable if image.is_native] or runnable

    def chosen(self, gpu: Arch) -> Image | None:
        """Return the image that the driver loads: the newest, then the most specific."""
        rank = {"": 0, "f": 1, "a": 2}
        return max(self.serving(gpu), key=lambda i: (i.arch, rank[i.variant]), default=None)


def chosen_target(targets: list[str], gpu: Arch) -> str | None:
    """Return the one of nvcc's targets, such as sm_90a or compute_80, that the driver loads."""
    images = []
    for target in targets:
        kind, _, number = target.rstrip("af").partition("_")
        variant = target[-1] if target[-1].isalpha() else ""
        arch = arch_from_number(int(number))
        images.append(Image(range(0), _CUBIN if kind == "sm" else _PTX, arch, variant))
    image = Container(0, range(0), tuple(images)).chosen(gpu)
    return str(image) if image else None


def containers(data: bytes | bytearray, source: str) -> list[Container]:
    """List a library's containers. `source` names the library in errors."""
    if not data.startswith(elf.MAGIC):
        return []
    try:
        found = elf.sections(data)
        return [c for name in _SECTIONS if name in found for c in _walk(data, found[name])]
    except (ValueError, struct.error) as error:
        raise InputError(f"cannot read the GPU code of {source}: {error}.") from None


def _walk(data: bytes | bytearray, section: range) -> Iterator[Container]:
    at = section.start
    # Zeros between containers are alignment, or what pruning left.
    while start := _next_nonzero(data, at, section.stop):
        magic, _, header_size, body_size = _CONTAINER.unpack_from(data, start)
        at = start + header_size + body_size
        if magic != _MAGIC or header_size < _CONTAINER.size or at > section.stop:
            raise ValueError(f"there is no whole container at offset {start:#x}")
        body = range(start + header_size, at)
        yield Container(start, body, tuple(_images(data, body)))


def _next_nonzero(data: bytes | bytearray, at: int, stop: int) -> int | None:
    while data.startswith(_ZEROS, at, stop):
        at += len(_ZEROS)
    match = _NOT_ZERO.search(data, at, stop)
    return match.start() if match else None


def _images(data: bytes | bytearray, body: range) -> Iterator[Image]:
    at = body.start
    while at < body.stop:
        kind, _, header_size, payload_size, minor, major, arch, flags = _IMAGE.unpack_from(data, at)
        span = range(at, at + header_size + payload_size)
        if header_size < _IMAGE.size or span.stop > body.stop:
            raise ValueError(f"there is no whole image at offset {at:#x}")
        variant = next((letter for flag, letter in _VARIANTS if flags & flag), "")
        yield Image(span, kind, arch_from_number(arch), variant, (major, minor))
        at = span.stop


def prune(data: bytearray, gpus: Archs, source: str) -> bool:
    """Keep only the images that serve one of `gpus`, and say whether any was dropped.

    Host code points at the containers, so each stays at its offset. Its remaining images move
    to the front, and the rest becomes zeros. The driver accepts an empty container.
    """
    dropped = False
    for container in containers(data, source):
        wanted = {image for gpu in gpus for image in container.serving(gpu)}
        remaining = [image for image in container.images if image in wanted]
        if len(remaining) == len(container.images):
            continue
        dropped = True
        refill(data, container, body_of(data, remaining))
    return dropped


def body_of(data: bytes | bytearray, images: Iterable[Image]) -> bytes:
    """Join images into the body of a container."""
    return b"".join(data[image.span.start : image.span.stop] for image in images)


def refill(data: bytearray, container: Container, body: bytes) -> None:
    """Replace a container's body with one that is no longer, and pad it with zeros."""
    assert len(body) <= len(container.body)
    struct.pack_into("<Q", data, container.offset + 8, len(body))
    data[container.body.start : container.body.stop] = body.ljust(len(container.body), b"\0")


def standalone(body: bytes) -> bytes:
    """Add a header to a body, which gives a file that NVIDIA's tools read."""
    return _CONTAINER.pack(_MAGIC, 1, _CONTAINER.size, len(body)) + body


def without_header(container: bytes) -> bytes:
    """Return the body of a container that is a file of its own."""
    _, _, start, size = _CONTAINER.unpack_from(container)
    return container[start : start + size]
