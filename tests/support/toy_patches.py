"""Edits to the toy extension: what each compiles and changes, or why it is refused."""

from support.toy_extension import ATTRIBUTE, FILES, OURS, STOCK

CMAKE, SCALE, STATE = "CMakeLists.txt", "csrc/scale.cpp", "csrc/state.cpp"
LEFT, RIGHT = "csrc/left/twin.cu", "csrc/right/twin.cu"
TRIPLED = {SCALE: ("kFactor * x", "3 * x")}
EVERY_CALLER = {"scale": 3, "total": 11, "at_start": 21, "pointer": 15}


def listed(source):
    return {CMAKE: (f"  {STATE}\n", f"  {STATE}\n  {source}\n")}


def more_cmake(line):
    return {CMAKE: FILES[CMAKE] + line + "\n"}


JOINED = {
    "a body, for every caller": (TRIPLED, [SCALE], EVERY_CALLER),
    "a header, also where a macro names it": (
        {"csrc/factor.h": ("2", "3")},
        [SCALE, "csrc/offset.cpp"],
        EVERY_CALLER | {"offset": 13, "total": 12},
    ),
    "an exception": ({SCALE: ("x > 100", "x > 10")}, [SCALE], {"caught": -1}),
    "an exported variable": (
        {"csrc/offset.cpp": ("20", "30")},
        ["csrc/offset.cpp"],
        {"limits": 130},
    ),
    # As when two sources give one function to std::call_once.
    "the address of an exported function, which is the same on both sides": (
        {"csrc/offset.cpp": ("x + kFactor + EXTRA", "x + kFactor + (offset_pointer == offset)")},
        ["csrc/offset.cpp"],
        {"offset": 13, "total": 9},
    ),
    "the module's own entry": (
        {"csrc/bindings.cpp": ("scale(1)", "scale(4)")},
        ["csrc/bindings.cpp"],
        {"scale": 8},
    ),
    "one source's flags": (
        more_cmake(
            "set_source_files_properties(csrc/offset.cpp PROPERTIES COMPILE_FLAGS -DEXTRA=5)"
        ),
        ["csrc/offset.cpp"],
        {"offset": 17, "total": 13},
    ),
    "a new op that calls upstream's code": (
        listed("csrc/new.cpp")
        | {"csrc/new.cpp": '#include "ops.h"\nstatic Op op("new", [] { return scale(9); });\n'},
        ["csrc/new.cpp"],
        {"new": 18},
    ),
    "the first of two sources of one name": (
        {LEFT: ("*out = 1", "*out = 2")},
        [LEFT],
        # Both launch through the one copy of their header's function.
        dict.fromkeys(("left", "left_shared", "right_shared"), OURS),
    ),
    "the second": (
        {RIGHT: ("*out = 1", "*out = 2")},
        [RIGHT],
        dict.fromkeys(("right", "left_shared", "right_shared"), OURS),
    ),
    "a kernel that upstream's code launches": (
        {"csrc/kernels.cu": ("* N", "* 2 * N")},
        ["csrc/kernels.cu"],
        {"product": ATTRIBUTE + OURS},
    ),
    "the launch of upstream's kernel": (
        {"csrc/launcher.cu": ("1000", "2000")},
        ["csrc/launcher.cu"],
        {"product": STOCK["product"] + 1000},
    ),
}


# What no join is sure to get right, with the reason, and what the ops give after a whole compile.
COMPILED_WHOLE = {
    "hides the variable hidden_limit": (
        {SCALE: ("kFactor * x", "hidden_limit * x")},
        {"scale": 100, "total": 302, "at_start": 700, "pointer": 500},
    ),
    "each have their own hidden_limit": ({STATE: ("100", "200")}, {"limits": 220}),
    "each have their own calls": (
        {SCALE: ("  if (x > 100)", "  ++calls();\n  if (x > 100)")},
        {},  # The op that counts runs before the one that calls `checked`.
    ),
    "launch_shared, and upstream's copy of it may hold": (
        {LEFT: ("launch_shared<1>()", "9")},
        {"left_shared": 9},
    ),
    "two addresses for scale": (
        {SCALE: ("int checked(", "int (*other_pointer)(int) = scale;\nint checked(")},
        {},
    ),
    "an initializer with a priority": (
        {
            SCALE: (
                "int scale(",
                "__attribute__((constructor(200))) void f() { tiny(); }\nint scale(",
            )
        },
        {},
    ),
    "the order of its sources changes": (
        {CMAKE: (f"  {SCALE}\n  csrc/offset.cpp\n", f"  csrc/offset.cpp\n  {SCALE}\n")},
        {},
    ),
}
ALL_OURS = {name: OURS for name in STOCK if name.startswith(("left", "right"))}
ALL_OURS |= {"product": ATTRIBUTE + OURS}

REFUSED = {
    "scale is still used": {SCALE: ("int scale(int x)", "int scale(long x)")},
    "checked is still used": {SCALE: ("int checked(", "int renamed(")},
    "offset is still used": {CMAKE: ("  csrc/offset.cpp\n", ""), "csrc/offset.cpp": None},
    "exported_limit is still used": {"csrc/offset.cpp": ("int exported_limit", "int renamed")},
    "missing is used, and no source": {
        SCALE: ("int scale(int x) {", "int missing();\nint scale(int x) {missing();")
    },
    "no_such_limit is used, and no source": {
        SCALE: (
            "int scale(int x) {",
            "extern int no_such_limit;\nint scale(int x) {++no_such_limit;",
        )
    },
    "offset is defined by an unchanged source": {
        "csrc/launcher.cu": ("extern", "int offset(int) { return 1; }\nextern")
    },
    "linked with nccl": more_cmake("target_link_libraries(_C PRIVATE nccl)"),
    "scale.cpp needs CUTLASS v0.1": {SCALE: ("#include", '#include "cutlass/half.h"\n#include')},
}
