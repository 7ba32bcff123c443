"""Writes jumps into upstream's library, and links the new objects into a library that loads it."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from enginekiln.gpu import elf
from enginekiln.gpu.nvidia import fatbin
from enginekiln.steps.compiler import BuildDirectory
from enginekiln.steps.native.joining.initializers import NewInitializer
from enginekiln.steps.native.joining.library import Library
from enginekiln.steps.native.joining.link_plan import LinkPlan
from enginekiln.wheels.manifest import KEPT

_GLUE = Path(__file__).with_name("glue.c.in")
_INIT_ARRAY_SIZE = 27
_SIZE_IN_MEMORY = 40  # In a segment's header.
_OUR_ENTRY, _START = "enginekiln_entry", "enginekiln_start_"


def link_with_trampolines(
    library: Library,
    plan: LinkPlan,
    directory: BuildDirectory,
    objects: Mapping[str, str],
    needed: Sequence[str],
) -> tuple[bytes, str]:
    """Edit `library.data` in place, and return our library and the file name for upstream's.

    `objects` names the object file of each recompiled source.
    """
    end = library.segments[-1].address + library.segments[-1].size
    slots = end + -end % 8
    _edit(library, plan, slots)
    # So that our library cannot load one with other jumps, or from another release.
    digest = hashlib.sha256(library.data).hexdigest()[:10]
    original = f"{library.entry.removeprefix('PyInit_')}{KEPT}{digest}.so"
    for source, name in objects.items():
        # The glue finds upstream's library by its entry's name, and runs all initializers itself.
        edits = [f"--redefine-sym={library.entry}={_OUR_ENTRY}", "--remove-section=.init_array"]
        edits += [
            f"--add-symbol={_START}{index}={own.function.section}:{own.function.offset},global"
            for index, own in enumerate(plan.initializers)
            if isinstance(own, NewInitializer) and own.source == source
        ]
        directory.run([f"gcc/bin/{directory.triple}-objcopy", *edits, name])
    (directory.folder / "glue.c").write_text(_glue(library, plan, slots))
    exported = "".join(f'"{name}";\n' for name in plan.exported)
    script = f"{{\n{'global:' * bool(exported)}\n{exported}local: *;\n}};\n"
    (directory.folder / "exports.lds").write_text(script)
    directory.run([*directory.gcc, "-O2", "-fPIC", "-ffunction-sections", "-c", "glue.c"])
    options = "-Wl,--strip-debug,--version-script=exports.lds,--wrap=__cudaRegisterFunction"
    words = [options, "glue.o", *objects.values()]
    return directory.link(words, [f"$ORIGIN/{original}", *needed]), original


def _edit(library: Library, plan: LinkPlan, slots: int) -> None:
    """Write the jumps and traps, drop unused GPU code, and reserve the table at `slots`."""
    data, text, last = library.data, library.sections[".text"], library.segments[-1]
    for container in fatbin.containers(data, library.entry):
        code = library.sections[".nv_fatbin"]
        if container.offset - code.offset + code.address in plan.dropped:
            fatbin.refill(data, container, b"")
    edits = dict.fromkeys(plan.gone, library.machine.trap)
    for index, address in enumerate(plan.moved):
        place = plan.relays.get(address, address)
        edits[address] = library.machine.branch(address, place)
        edits[place] = library.machine.jump(place, slots + 8 * index)
    for address, instructions in edits.items():
        at = library.offset(address, text)
        data[at : at + len(instructions)] = instructions
    size = slots + 8 * len(plan.moved) - last.address
    struct.pack_into("<Q", data, last.header + _SIZE_IN_MEMORY, size)
    # The glue runs those that are left, once the jumps lead somewhere.
    dynamic = library.sections[".dynamic"]
    for index, (tag, _) in enumerate(struct.iter_unpack("<qQ", elf.contents(data, dynamic))):
        if tag == _INIT_ARRAY_SIZE:
            struct.pack_into("<Q", data, dynamic.offset + 16 * index + 8, 0)


def _glue(library: Library, plan: LinkPlan, slots: int) -> str:
    """Fill in the C source that sets the jumps' targets when our library is loaded."""
    lines = "\n".join
    new = [at for at, start in enumerate(plan.initializers) if isinstance(start, NewInitializer)]
    ours = [_OUR_ENTRY if name == library.entry else name for name in plan.moved.values()]
    return Template(_GLUE.read_text()).substitute(
        entry=library.entry,
        entry_offset=library.shared[library.entry].address,
        slots=slots,
        declarations=lines(f'OURS({index}, "{name}")' for index, name in enumerate(ours)),
        moved=lines(
            f"{{ours_{index}, {address * (address in plan.still_named)}}},"
            for index, address in enumerate(plan.moved)
        ),
        borrowed=lines(
            f'BORROWED({index}, "{name}", {address})'
            for index, (name, address) in enumerate(plan.borrowed.items())
        ),
        new_initializers=lines(f"extern initializer {_START}{index};" for index in new),
        initializers=lines(
            f"  {_START}{index}(ARGUMENTS);"
            if isinstance(start, NewInitializer)
            else f"  ((initializer *)upstream({start}))(ARGUMENTS);"
            for index, start in enumerate(plan.initializers)
        ),
    )
