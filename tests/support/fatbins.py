"""Tiny shared libraries with GPU code, written from the format's description."""

import re
import struct


def image(target):
    """`target` is like sm_90a or compute_80. The payload names it, so tests can search for it."""
    kind, number, variant = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target).groups()
    payload = f"<{target}>".encode().ljust(32, b"!")
    header = bytearray(64)
    struct.pack_into("<HHIQ", header, 0, 2 if kind == "sm" else 1, 0x101, 64, len(payload))
    struct.pack_into("<HHI", header, 24, 0, 9, int(number))  # PTX 9.0, as CUDA 13.0 writes.
    struct.pack_into("<Q", header, 40, {"": 0, "a": 0x100000, "f": 0x200000}[variant] | 0x11)
    return bytes(header) + payload


def container(targets):
    body = b"".join(map(image, targets))
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def library(*containers):
    return with_section(".nv_fatbin", b"".join(map(container, containers)))


def with_section(name, code):
    names = f"\0{name}\0.shstrtab\0".encode()
    header = bytearray(b"\x7fELF\x02\x01\x01".ljust(64, b"\0"))
    struct.pack_into("<Q", header, 0x28, 64 + len(code) + len(names))
    struct.pack_into("<3H", header, 0x3A, 64, 3, 2)
    rows = [(0, 0, 0, 0), (1, 1, 64, len(code)), (len(name) + 2, 3, 64 + len(code), len(names))]
    table = b"".join(struct.pack("<II16xQQ24x", *row) for row in rows)
    return bytes(header) + code + names + table


def targets_in(data):
    return [found.decode() for found in re.findall(rb"<((?:sm|compute)_\w+)>", data)]
