"""Random C++ extensions, and random patches to them, for comparing a join with a whole compile.

An extension is a list of entities, each of which uses only earlier ones. Each has a header of its
own, so that a patch reaches only some of the sources. Every program keeps the one-definition rule.
"""

from dataclasses import dataclass, replace

SOURCES = [f"csrc/s{index}.cpp" for index in range(4)]
MAIN = "csrc/main.cpp"
# For each kind of entity: its header, its part of its source, and an expression that uses it.
# @ stands for its name, BODY for statements that compute a value, and VALUE for a number.
KINDS = {
    "function": ("U @(U x);", "NOINLINE U @(U x) { BODY }", "@(VALUE)"),
    "inline": ("NOINLINE inline U @(U x) { BODY }", "", "@(VALUE)"),
    "template": ("template <U N> NOINLINE U @(U x) { x += N; BODY }", "", "@<VALUE % 2>(x)"),
    "explicit": (
        "template <U N> __attribute__((noipa)) U @(U x) { x += N; BODY }\n"
        "extern template U @<1>(U);",
        "template U @<1>(U);",
        "@<1>(x)",
    ),
    "counter": ("NOINLINE inline U @(U x) { static U calls; x += ++calls; BODY }", "", "@(x)"),
    "macro": ("#define @ VALUE", "", "@"),
    "variable": ("extern U @;", "U @ = VALUE;", "++@"),
    "constant": ("extern const U @;", "const U @ = VALUE;", "@"),
    "computed": ("extern U @;", "U @ = [](U x) { BODY }(1);", "@++"),
    "shared": ("inline U @ = VALUE;", "", "++@"),
    "static": ("", "static U @_state = VALUE;\nstatic U @(U x) { x += ++@_state; BODY }", "@(x)"),
    "initializer": ("", "static U @ = note([](U x) { BODY }(VALUE));", None),
    "constructor": ("", "__attribute__((constructor)) void @() { note(VALUE); }", None),
    "virtual": (
        "struct @ { virtual U get(U x); };",
        "U @::get(U x) { BODY }",
        "[](U x) { @ own; @ *volatile at = &own; return at->get(x); }(x)",
    ),
    "pointer": (
        "U @(U x);\nextern U (*@_at)(U);",
        "U @(U x) { BODY }\nU (*@_at)(U) = @;",
        "(@_at(x) + (@_at == @))",
    ),
}
# The plainest kinds are the most frequent, as in real code.
_DRAWN = [*KINDS, *["function"] * 5, *["template", "inline", "initializer"] * 2]
_IN_HEADERS = {"inline", "template", "explicit", "counter"}
_STATELESS = {"function", "inline", "template", "explicit", "virtual"}
_BASE = "#pragma once\nusing U = unsigned;\nU note(U value);\n"
_MAIN = """#include "base.h"
static U trace;
U note(U value) { return trace = 31 * trace + value; }
U run0(U), run1(U), run2(U), run3(U);
extern "C" U answer() {
  for (U x = 0; x < 2; ++x) note(run0(x)), note(run1(x)), note(run2(x)), note(run3(x));
  return trace;
}
extern "C" void* PyInit__C() { return nullptr; }
"""


@dataclass(frozen=True)
class Entity:
    name: str
    kind: str
    home: int  # The source that defines it.
    value: int
    uses: tuple[tuple[str, int], ...]  # Earlier entities, each with a number for its expression.
    is_hidden: bool = False
    is_noinline: bool = False
    is_defined: bool = True
    copied_to: int | None = None  # Another source that defines it too.


def _usable(entities, kind, home):
    return [
        each.name
        for each in entities
        if KINDS[each.kind][2]
        and (each.kind != "static" or (each.home == home and kind not in _IN_HEADERS))
    ]


def _uses(draw, entities, kind, home, most):
    usable = _usable(entities, kind, home)
    names = draw.sample(usable, min(len(usable), draw.randint(most // 2, most)))
    return tuple((name, draw.randrange(9)) for name in names)


def _entity(draw, entities, name):
    kind, home = draw.choice(_DRAWN), draw.randrange(len(SOURCES))
    uses = _uses(draw, entities, kind, home, 2) if "BODY" in "".join(KINDS[kind][:2]) else ()
    # One hidden variable rules out most joins, which would leave them untested.
    is_hidden = draw.random() < (0.7 if kind in _STATELESS else 0.04)
    return Entity(name, kind, home, draw.randrange(99), uses, is_hidden, draw.random() < 0.5)


def random_extension(draw):
    entities = []
    for index in range(draw.randint(8, 16)):
        entities.append(_entity(draw, entities, f"e{index}"))
    runs = [
        Entity(f"run{home}", "function", home, home, _uses(draw, entities, "function", home, 5))
        for home in range(len(SOURCES))
    ]
    return entities + runs


def random_patch(draw, entities):
    """Gives the entities after a few edits, which may leave a program that cannot be linked."""
    entities = list(entities)
    for number in range(draw.randint(1, 3)):
        at = draw.randrange(len(entities))
        old, home = entities[at], draw.randrange(len(SOURCES))
        earlier = [each for each in entities[:at] if not each.name.startswith("run")]
        new = _entity(draw, earlier, f"new{number}")
        # Another edit to the same source is what makes old inlined code matter.
        run = next(i for i, each in enumerate(entities) if each.name == f"run{old.home}")
        edit = draw.choice(
            ["value"] * 4 + ["uses", "fewer", "add"] * 2 + ["move", "remove", "copy"]
        )
        if edit in ("value", "fewer"):
            entities[at] = replace(old, value=old.value + 1)
        if edit == "fewer":
            entities[run] = replace(entities[run], uses=entities[run].uses[1:][::2])
        elif edit == "uses" and old.uses:
            entities[at] = replace(old, uses=_uses(draw, earlier, old.kind, old.home, 3))
        elif edit == "add":
            if new.name in _usable([new], "function", old.home):
                entities[run] = replace(entities[run], uses=(*entities[run].uses, (new.name, 1)))
            entities.insert(len(earlier), new)
        elif edit == "move" and old.kind != "static" and not old.name.startswith("run"):
            entities[at] = replace(old, home=home)
        elif edit == "remove":
            entities[at] = replace(old, is_defined=False)
        elif edit == "copy" and home != old.home:
            entities[at] = replace(old, copied_to=home)
    return entities


def files_of(entities):
    by_name = {each.name: each for each in entities}

    def filled(text, entity, value):
        uses = (filled(KINDS[by_name[n].kind][2], by_name[n], v) for n, v in entity.uses)
        if "BODY" in text:
            steps = "".join(f"x = 3 * x + {use}; " for use in uses)
            text = text.replace("BODY", f"{steps}return x + VALUE;")
        text = text.replace("NOINLINE", "__attribute__((noinline))" * entity.is_noinline)
        return text.replace("VALUE", str(value)).replace("@", entity.name)

    def includes(names):
        return "".join(f'#include "{name}.h"\n' for name in ("base", *dict.fromkeys(names)))

    files = {"csrc/base.h": _BASE, MAIN: _MAIN}
    for each in entities:
        text = filled(KINDS[each.kind][0], each, each.value)
        if each.is_hidden:
            text = f"#pragma GCC visibility push(hidden)\n{text}\n#pragma GCC visibility pop"
        needs = [name for name, _ in each.uses] if each.kind in _IN_HEADERS else []
        files[f"csrc/{each.name}.h"] = f"#pragma once\n{includes(needs)}{text}\n"
    for index, source in enumerate(SOURCES):
        own = [e for e in entities if e.is_defined and index in (e.home, e.copied_to)]
        own = [each for each in own if KINDS[each.kind][1]]
        names = [name for each in own for name in (each.name, *dict(each.uses))]
        parts = (filled(KINDS[each.kind][1], each, each.value) + "\n" for each in own)
        files[source] = includes(names) + "".join(parts)
    files["CMakeLists.txt"] = (
        "find_package(Python)\nset(CMAKE_CXX_STANDARD 17)\n"
        f"Python_add_library(_C MODULE USE_SABI 3 {' '.join(SOURCES)} {MAIN})\n"
        "target_include_directories(_C PRIVATE csrc)\n"
    )
    return files
