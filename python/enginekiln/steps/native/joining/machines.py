"""Encodes jumps, and finds the addresses that code refers to, for x86-64 and AArch64."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

Uses = Iterator[tuple[int, bool]]


class InstructionSet(NamedTuple):
    """What joining needs to know of one CPU's instructions."""

    # Given its own address and a pointer's, encodes a jump through that pointer.
    jump: Callable[[int, int], bytes]
    branch: Callable[[int, int], bytes]  # Encodes a shorter, direct jump.
    trap: bytes
    # Given a function's code and address, yields each address that it refers to, and whether
    # that is an operand rather than a branch's target. It may yield too many.
    uses: Callable[[bytes, int], Uses]


# The last byte before a 32-bit distance of under 1 GiB: of a call, a jump, or a memory operand.
_X86_USE = re.compile(
    rb"(?:[\xe8\xe9\x05\x0d\x15\x1d\x25\x2d\x35\x3d]|(?<=\x0f)[\x80-\x8f])"
    rb"(?=...[\x00-\x3f\xc0-\xff])",
    re.S,
)
# The bytes of the constant that follows an operand, by opcode.
_X86_CONSTANTS = dict.fromkeys(b"\x6b\x80\x83\xc0\xc1\xc6\xf6", 1)
_X86_CONSTANTS |= dict.fromkeys(b"\x69\x81\xc7\xf7", 4)


def _x86_jump(address: int, pointer: int) -> bytes:
    return b"\xff\x25" + struct.pack("<i", pointer - address - 6)


def _x86_branch(address: int, target: int) -> bytes:
    return b"\xe9" + struct.pack("<i", target - address - 5)


def _x86_uses(code: bytes, address: int) -> Uses:
    for match in _X86_USE.finditer(code):
        at = match.end()
        target = address + at + 4 + int.from_bytes(code[at : at + 4], "little", signed=True)
        is_operand = code[at - 1] < 0x40
        yield target + (_X86_CONSTANTS.get(code[at - 2], 0) if is_operand else 0), is_operand


def _arm_jump(address: int, pointer: int) -> bytes:
    """Encode adrp, ldr and br through x16, a register that any call may overwrite."""
    pages = (pointer >> 12) - (address >> 12)
    adrp = 0x90000010 | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    return struct.pack("<3I", adrp, 0xF9400210 | (pointer & 0xFFF) << 7, 0xD61F0200)


def _arm_branch(address: int, target: int) -> bytes:
    return struct.pack("<I", 0x14000000 | target - address >> 2 & 0x3FFFFFF)


def _signed(value: int, bits: int) -> int:
    return value - (value >> bits - 1 << bits)


def _arm_uses(code: bytes, address: int) -> Uses:
    """Find addresses. One is built from a page and an offset, which may come in either order."""
    pages: dict[int, set[int]] = defaultdict(set)
    offsets = []
    for index, (word,) in enumerate(struct.iter_unpack("<I", code[: len(code) & ~3])):
        at = address + 4 * index
        if word & 0x7C000000 == 0x14000000:  # b, bl
            yield at + 4 * _signed(word & 0x3FFFFFF, 26), False
        elif word & 0x1F000000 == 0x10000000:  # adrp, adr
            distance = _signed(word >> 3 & 0x1FFFFC | word >> 29 & 3, 21)
            if word >> 31:
                pages[word & 31].add((at >> 12) + distance << 12)
            else:
                yield at + distance, True
        elif word & 0xFFC00000 == 0x91000000:  # add
            offsets.append((word >> 5 & 31, word >> 10 & 0xFFF))
        elif word & 0x3B000000 == 0x39000000:  # ldr, str
            scale = 4 if word & 0x04800000 == 0x04800000 else word >> 30
            offsets.append((word >> 5 & 31, (word >> 10 & 0xFFF) << scale))
    for register, offset in offsets:
        yield from ((page + offset, True) for page in pages.get(register, ()))


INSTRUCTION_SETS = {
    "x86_64": InstructionSet(_x86_jump, _x86_branch, b"\x0f\x0b", _x86_uses),
    "aarch64": InstructionSet(_arm_jump, _arm_branch, bytes(4), _arm_uses),
}
