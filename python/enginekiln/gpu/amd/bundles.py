"""Reads clang's offload bundles, which hold the AMD GPU code inside a shared library.

A library has one bundle for each HIP source file. A bundle has one entry for each target that the
file was compiled for, and may be compressed as a whole.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.gpu import elf
from enginekiln.gpu.backend import Arch

_SECTION = ".hip_fatbin"
_MOVED_OUT = ".rocm_kpack_ref"  # It names the archives that have taken the bundles' place.
_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_COUNT = struct.Struct("<24sQ")  # Magic, number of entries.
_ENTRY = struct.Struct("<QQQ")  # Offset, size, length of the name that follows.
# By version: method, size with this header (not in version 1), and size once it is unpacked.
_HEADERS = {1: struct.Struct("<6xHI8x"), 2: struct.Struct("<6xHII8x"), 3: struct.Struct("<6xHQQ8x")}
_ZLIB, _ZSTD = 0, 1
_LARGEST_TABLE = 1 << 16
_PIECE = 1 << 12  # How much is unpacked at a time, as a whole bundle may have gigabytes.
_NOT_ZERO = re.compile(rb"[^\0]")
_TARGET = re.compile(r"-(gfx[\w-]+|amdgcnspirv)((?::[\w+-]+)*)$")
_SPIRV = "amdgcnspirv"  # The runtime compiles it for any GPU.
# The GPUs that run the code of each generic target, from LLVM's guide to its AMDGPU backend.
_GENERIC = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9(4[012]|50)",
    "gfx10-1-generic": "gfx101[0-3]",
    "gfx10-3-generic": "gfx103[0-6]",
    "gfx11-generic": "gfx11[05][0-3]",
    "gfx12-generic": "gfx120[01]",
    "gfx12-5-generic": "gfx1250",
    _SPIRV: "gfx.*",
}


def arch_named(name: str) -> Arch | None:
    """Read a name such as gfx1201 or gfx90a. Its last two digits are hexadecimal."""
    match = re.fullmatch(r"gfx([6-9]|[1-9][0-9])([0-9][0-9a-f])", name)
    return Arch(int(match[1]), int(match[2], 16), name) if match else None


class Image(NamedTuple):
    """One source file's kernels, compiled for one target."""

    span: range  # Of the whole bundle, as a compressed entry has no bytes of its own.
    arch: Arch
    features: str  # Such as `:xnack-`. They depend on the machine's settings, and are not checked.

    @property
    def is_native(self) -> bool:
        return self.arch.name != _SPIRV

    def runs_on(self, gpu: Arch) -> bool:
        """Say whether a GPU can run this. Unlike a cubin, it runs on no later GPU."""
        family = _GENERIC.get(self.arch.name)
        return bool(re.fullmatch(family, gpu.name)) if family else gpu == self.arch

    def __str__(self) -> str:
        return self.arch.name + self.features


class Bundle(NamedTuple):
    """The images among which HIP chooses for one source file."""

    offset: int
    images: tuple[Image, ...]

    def serving(self, gpu: Arch) -> list[Image]:
        """Return the machine code that a GPU can run or, if there is none, any SPIR-V."""
        runnable = [image for image in self.images if image.runs_on(gpu)]
        return [image for image in runnable if image.is_native] or runnable


def bundles(data: bytes | bytearray, source: str) -> list[Bundle]:
    """List a library's bundles. `source` names the library in errors."""
    if data[: len(elf.MAGIC)] != elf.MAGIC:
        return []
    try:
        if _MOVED_OUT in (sections := elf.sections(data)):
            raise ValueError("it is kept in kpack archives, and not in the library")
        return list(_walk(data, sections.get(_SECTION, range(0))))
    except (ValueError, struct.error) as error:
        raise InputError(f"cannot read the GPU code of {source}: {error}.") from None


def _walk(data: bytes | bytearray, section: range) -> Iterator[Bundle]:
    at = section.start
    while found := _NOT_ZERO.search(data, at, section.stop):  # The zeros are alignment.
        start = found.start()
        if data[start : start + len(_COMPRESSED)] == _COMPRESSED:
            head, stored, room = _unpack(data, range(start, section.stop))
            names, _ = _entries(head, room, start)
        else:
            head = bytes(data[start : start + _LARGEST_TABLE])
            names, stored = _entries(head, section.stop - start, start)
        at = start + stored
        yield Bundle(start, tuple(_images(names, range(start, at))))


def _unpack(data: bytes | bytearray, rest: range) -> tuple[bytes, int, int]:
    """Return the start of a compressed bundle's contents, its size, and the size of those."""
    import zstandard  # noqa: PLC0415 - only ROCm's libraries need it

    (version,) = struct.unpack_from("<4xH", data, rest.start)
    if not (header := _HEADERS.get(version)):
        raise ValueError(f"a compressed bundle has the unknown version {version}")
    method, *declared, size = header.unpack_from(data, rest.start)
    limit = declared[0] if declared else len(rest)
    if method not in (_ZLIB, _ZSTD) or limit > len(rest):
        raise ValueError(f"there is no whole bundle at offset {rest.start:#x}")
    zstd = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    stream = zlib.decompressobj() if method == _ZLIB else zstd.decompressobj()
    head, at, stop = b"", rest.start + header.size, rest.start + limit
    try:
        # The table of entries is enough, unless only the stream's end tells where the bundle ends.
        while not (stream.eof or (declared and len(head) == _LARGEST_TABLE)):
            if not (piece := bytes(data[at : min(at + _PIECE, stop)])):
                raise ValueError(f"there is no whole bundle at offset {rest.start:#x}")
            head += stream.decompress(piece)[: _LARGEST_TABLE - len(head)]
            at += len(piece)
    except (zlib.error, zstandard.ZstdError) as error:
        raise ValueError(f"the bundle at offset {rest.start:#x} is damaged ({error})") from None
    return head, limit if declared else at - len(stream.unused_data) - rest.start, size


def _entries(head: bytes, room: int, offset: int) -> tuple[list[str], int]:
    """Return the names of a bundle's entries that are not empty, and where the bundle ends."""
    magic, count = _COUNT.unpack_from(head)
    names, at, end = [], _COUNT.size, 0
    for _ in range(count if magic == _PLAIN else 0):
        start, size, length = _ENTRY.unpack_from(head, at)
        at = min(at + _ENTRY.size + length, len(head) + 1)
        if size:
            names.append(head[at - length : at].decode())
            end = max(end, start + size)
    if magic != _PLAIN or at > len(head) or max(at, end) > room:
        raise ValueError(f"there is no whole bundle at offset {offset:#x}")
    return names, max(at, end)


def _images(names: list[str], span: range) -> Iterator[Image]:
    for name in (name for name in names if not name.startswith("host-")):
        if not (target := _TARGET.search(name)):
            raise ValueError(f"a bundle has the unknown target {name!r}")
        yield Image(span, arch_named(target[1]) or Arch(0, 0, target[1]), target[2])
