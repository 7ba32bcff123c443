"""Edits upstream's library along a seam, and links the new objects into one that loads it."""

import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path
from string import Template

from enginekiln.gpu import elf
from enginekiln.gpu.nvidia import fatbin
from enginekiln.steps.compiler import Workshop
from enginekiln.steps.native.joining.library import Library
from enginekiln.steps.native.joining.seam import Seam
from enginekiln.wheels.manifest import KEPT

_GLUE = Path(__file__).with_name("glue.c.in")
_INIT_ARRAY_SIZE = 27
_SIZE_IN_MEMORY = 40  # In a segment's header.
_OUR_ENTRY = "enginekiln_entry"


def stitch(
    library: Library, seam: Seam, shop: Workshop, objects: list[str], needed: list[str]
) -> tuple[bytes, str]:
    """Our library, and the file name that it loads `library.data` by, which is edited."""
    end = library.segments[-1].address + library.segments[-1].size
    slots = end + -end % 8
    _edit(library, seam, slots)
    # So that our library cannot load one with other jumps, or from another release.
    digest = hashlib.sha256(library.data).hexdigest()[:10]
    kept = f"{library.entry.removeprefix('PyInit_')}{KEPT}{digest}.so"
    if library.entry in seam.moved.values():
        # The glue finds upstream's library by this name.
        for name in objects:
            rename = f"--redefine-sym={library.entry}={_OUR_ENTRY}"
            shop.run([f"gcc/bin/{shop.triple}-objcopy", rename, name])
    (shop.folder / "glue.c").write_text(_glue(library, seam, slots))
    exported = "".join(f'"{name}";\n' for name in seam.exported)
    script = f"{{\n{'global:' * bool(exported)}\n{exported}local: *;\n}};\n"
    (shop.folder / "exports.lds").write_text(script)
    shop.run([*shop.gcc, "-O2", "-fPIC", "-ffunction-sections", "-c", "glue.c"])
    options = "-Wl,--strip-debug,--version-script=exports.lds,--wrap=__cudaRegisterFunction"
    return shop.link([options, "glue.o", *objects], [f"$ORIGIN/{kept}", *needed]), kept


def _edit(library: Library, seam: Seam, slots: int) -> None:
    data, text, last = library.data, library.sections[".text"], library.segments[-1]
    for container in fatbin.containers(data, library.entry):
        code = library.sections[".nv_fatbin"]
        if container.offset - code.offset + code.address in seam.dropped:
            fatbin.refill(data, container, b"")
    edits = dict.fromkeys(seam.gone, library.machine.trap)
    for index, address in enumerate(seam.moved):
        place = seam.relays.get(address, address)
        edits[address] = library.machine.branch(address, place)
        edits[place] = library.machine.jump(place, slots + 8 * index)
    for address, instructions in edits.items():
        at = library.offset(address, text)
        data[at : at + len(instructions)] = instructions
    size = slots + 8 * len(seam.moved) - last.address
    struct.pack_into("<Q", data, last.header + _SIZE_IN_MEMORY, size)
    # The glue runs those that are left, once the jumps lead somewhere.
    dynamic = library.sections[".dynamic"]
    for index, (tag, _) in enumerate(struct.iter_unpack("<qQ", elf.contents(data, dynamic))):
        if tag == _INIT_ARRAY_SIZE:
            struct.pack_into("<Q", data, dynamic.offset + 16 * index + 8, 0)


def _glue(library: Library, seam: Seam, slots: int) -> str:
    def lines(rows: Iterable[str]) -> str:
        return "\n".join(rows)

    ours = [_OUR_ENTRY if name == library.entry else name for name in seam.moved.values()]
    return Template(_GLUE.read_text()).substitute(
        entry=library.entry,
        entry_offset=library.shared[library.entry].address,
        slots=slots,
        declarations=lines(f'OURS({index}, "{name}")' for index, name in enumerate(ours)),
        moved=lines(
            f"{{ours_{index}, {address * (address in seam.still_named)}}},"
            for index, address in enumerate(seam.moved)
        ),
        borrowed=lines(
            f'BORROWED({index}, "{name}", {address})'
            for index, (name, address) in enumerate(seam.borrowed.items())
        ),
        initializers=lines(f"{address}," for address in seam.initializers),
    )
