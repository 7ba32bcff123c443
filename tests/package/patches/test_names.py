"""Tests the check of imports and names. Python itself says which packages can be imported."""

import importlib
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toy

from enginekiln.engines.source import File
from enginekiln.patches.names.faults import find_faults
from enginekiln.wheels.wheel import Wheel

STOCK = {
    "kit/__init__.py": "VERSION = 1\n",
    "kit/base.py": "import os\nLIMIT = 1\nclass Base: ...\ndef mark(f): return f\n",
    "kit/user.py": "from kit.base import (\n    mark,  # (why)\n    Base,\n)\n",
    "kit/sub/__init__.py": "from .leaf import *\nNAME = 1\n",
    "kit/sub/leaf.py": "__all__ = ['LEAF', 'TWIG']\nLEAF = TWIG = HIDDEN = 1\n",
    "kit/sub/sibling.py": "from . import NAME\n",
    "kit/far.py": "from kit.sub import TWIG\nimport kit.base as b\nX = b.LIMIT\n",
    "kit/spaced/inner.py": "INNER = 1\n",
    "kit/lazy.py": "def __getattr__(name):\n    if name == 'late': return 1\n"
    "    raise AttributeError(name)\n",
    "kit/eager.py": "from kit.lazy import late\nfrom kit import spaced\n",
}
CHECKING = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from kit.base import Base\n"


def new(text, **others):
    return {"kit/new.py": text + "\n"} | {f"kit/{name}.py": t + "\n" for name, t in others.items()}


def edit(path, old, text):
    return {f"kit/{path}.py": STOCK[f"kit/{path}.py"].replace(old, text)}


# Each has the words that its first message must hold.
BROKEN = {
    "lost module": (new("import kit.gone.deep"), "new.py:1 imports kit.gone, which"),
    "lost relative module": (new("from .gone import x"), "imports kit.gone, which"),
    "above the package": (new("from .. import x"), "imports .., which"),
    "module as a package": (new("import kit.base.Base"), "imports kit.base.Base, which"),
    "lost name": (new("from kit.base import Base, Gone"), "imports kit.base.Gone"),
    "in a namespace package": (new("from kit.spaced import gone"), "imports kit.spaced.gone"),
    "from itself": ({"kit/__init__.py": "from . import gone\n"}, "imports kit.gone"),
    "attribute": (new("from kit import base\nX = base.GONE.y"), "new.py:2 uses kit.base.GONE"),
    "attribute of a chain": (new("import kit.base\nkit.base.gone()"), "uses kit.base.gone"),
    "base class": (new("class A(Gone): ..."), "uses Gone, which is not defined"),
    "decorator": (new("class A:\n    @gone\n    def f(self): ..."), "uses gone"),
    "default": (new("def f(*, x=GONE): ..."), "uses GONE"),
    "annotation": (new("class A:\n    x: Gone"), "uses Gone"),
    "own class": (new("class A:\n    def f(self) -> A: ..."), "uses A"),
    "too early": (new("X = Y\nY = 1"), "uses Y"),
    "only declared": (new("X: int\nY = X"), "uses X"),
    "type-only name": (new(CHECKING + "def f(x: Base): ..."), "uses Base"),
    "type-only export": (new("from kit.hints import Base", hints=CHECKING), "kit.hints.Base"),
    "after type-only": (new(CHECKING + "else:\n    import kit.gone"), "imports kit.gone"),
    "condition": (new("if gone():\n    pass"), "uses gone"),
    "not in __all__": (new("from kit.sub.leaf import *\nHIDDEN"), "uses HIDDEN"),
    "below a function": (new("def f(\n    x,\n):\n    return x\n\nf(gone)"), "new.py:6 uses gone"),
    "named as a label": (new("import kit.gone", b="dict(trace='kit.gone')"), "imports kit.gone"),
    "beside an alias": (
        new("from kit.b import X", b="import sys\ndef stub(name): sys.modules[name] = sys"),
        "imports kit.b.X",
    ),
    "circle": (edit("base", "import os", "from kit.user import Base"), "first imports this"),
    "renamed": (edit("base", "Base", "Root"), "user.py:1 imports kit.base.Base"),
    "removed attribute": (edit("base", "LIMIT", "MOST"), "far.py:3 uses kit.base.LIMIT"),
    "removed from a package": (edit("sub/__init__", "NAME", "X"), "sibling.py:1"),
    "removed behind a star": (edit("sub/leaf", ", 'TWIG'", ""), "far.py:1 imports kit.sub.TWIG"),
    "false __all__": (edit("sub/leaf", "LEAF =", "X ="), "imports kit.sub.leaf.LEAF"),
    "removed star": (edit("sub/__init__", "from .leaf import *", ""), "kit.sub.TWIG"),
    "removed __getattr__": ({"kit/lazy.py": "\n"}, "imports kit.lazy.late"),
    "deleted module": ({"kit/base.py": None}, "imports kit.base, which"),
    "deleted sibling": ({"kit/sub/leaf.py": None}, "imports kit.sub.leaf, which"),
    "emptied folder": ({"kit/spaced/inner.py": None}, "eager.py:2 imports kit.spaced"),
}
FILLS = "def fill(module):\n    for name in 'XY': setattr(module, name, 1)"
WORKING = {
    "star": new("from kit.base import *\nX = Base, os"),
    "foreign star": new("from os.path import *\nX = join"),
    "stars in a circle": new("from kit.b import *\nA = 1", b="from kit.new import *\nB = 1"),
    "grown __all__": new("from kit.b import *\nB", b="__all__ = []\nB = 1\n__all__ += ['B']"),
    "__getattr__": new("from kit.lazy import late"),
    "submodule": new("from kit import sub\nfrom kit.spaced import inner\nsub.leaf.HIDDEN"),
    "implicit submodule": {"kit/__init__.py": "import kit.base\nX = base.LIMIT\n"},
    "try": new("try:\n    import kit.gone\nexcept ImportError:\n    X = 1\nY = X"),
    "suppress": new("import contextlib\nwith contextlib.suppress(ImportError): import kit.gone"),
    "condition": new("import os\nif not os.sep:\n    import kit.gone\n    gone()"),
    "short circuits": new("0 and a\n1 if 1 else b\n[c for _ in ()]\nlambda: d\n1 < 0 < e"),
    "function": new("def f():\n    import kit.gone\n    return gone"),
    "type-only": new(CHECKING + "    import kit.gone\ndef f(x: 'Base'): ..."),
    "own TYPE_CHECKING": new("TYPE_CHECKING = True\nif TYPE_CHECKING:\n    X = 1\nX"),
    "lazy annotations": new("from __future__ import annotations\nx: A\ndef f(x: B) -> C: ..."),
    "class scope": new("_A__z = 1\nclass A:\n    x = __z\n    y = x, __qualname__"),
    "bindings": new(
        "for a in [1]: pass\nwith open(__file__) as b: pass\nc = (d := 1) + d\n"
        "match [1]:\n    case [e, *f]: pass\na, b, c, d, e, f"
    ),
    "function in a string": new(
        "if 1:\n    s = '''\ndef f():\n    '''\n    X = 1\n    t = '''\n'''\nX"
    ),
    "rebound module": new("from kit import base\nbase = 'text'\nbase.upper"),
    "global": new("def f():\n    global X\n    X = 1\nf()\nX"),
    "globals()": new("from kit.b import X", b="globals()['X'] = 1"),
    "exec": new("exec('X = 1')\nX"),
    "global enum": new("import enum\n@enum.global_enum\nclass E(enum.IntEnum):\n    X = 1\nX"),
    "set by another": new("import kit.b\nfrom kit.base import X", b="import kit.base as m\nm.X=1"),
    "set in a loop": new("from kit import b, base\nb.fill(base)\nbase.X", b=FILLS),
    "set by its name": new(
        "from kit.b import fill\nfill(__name__)\nX",
        b="import sys\ndef fill(name): vars(sys.modules[name]).update(X=1)",
    ),
    "set by its frame": new(
        "from kit.b import fill\nfill()\nX",
        b="import sys\ndef fill(): sys._getframe(1).f_globals.update(X=1)",
    ),
    "builtin": new("import kit.b\nKIT_X", b="import builtins\nbuiltins.KIT_X = 1"),
    "lazy table": new(
        "from kit.b import X",
        b="import sys, types\nsys.modules[__name__] = types.SimpleNamespace(X=1, __spec__=None)",
    ),
    "alias": new(
        "import kit.b\nfrom kit.old import Base",
        b="import sys, kit.base\nsys.modules[f'{__package__}.old'] = kit.base",
    ),
    "replaced by another": new(
        "import kit.b\nfrom kit.base import path", b="import os, sys\nsys.modules['kit.base'] = os"
    ),
    "alias from a table": new(
        "import kit.b, kit.old",
        b="import sys, kit.c\nfor name in kit.c.OLD: sys.modules[name] = sys",
        c="OLD = ['kit.old']",
    ),
    "moved __path__": new("import kit.b.leaf", b="__path__ = [__file__[:-4] + 'sub']"),
    "unused name removed": edit("base", "import os\n", ""),
    "renamed everywhere": edit("base", "Base", "Root") | edit("user", "Base", "Root"),
    "moved to a package": {"kit/base.py": None, "kit/base/__init__.py": STOCK["kit/base.py"]},
    "circle of modules": edit("base", "import os", "from kit import user") | {"kit/user.py": "\n"},
    "late circle": new("A = 1\nfrom kit.b import B", b="B = 1\nfrom kit.new import A"),
}


def faults(changes, stock=STOCK, python="3.12"):
    files = {path: text and File(text.encode()) for path, text in changes.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = toy.write_wheel(Path(folder), stock, "kit")
        with Wheel(path) as wheel:
            return find_faults(wheel, files, python)


def failing_modules(changes):
    """Import each module afresh, and list the files of those that fail."""
    files, failing = {p: text for p, text in (STOCK | changes).items() if text}, []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for path, text in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_text(text)
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        for path in files:
            try:
                importlib.import_module(path[:-3].removesuffix("/__init__").replace("/", "."))
            except (ImportError, NameError, AttributeError):
                failing.append(path)
            for name in [name for name in sys.modules if name.partition(".")[0] == "kit"]:
                del sys.modules[name]
    return failing


@pytest.mark.parametrize("kind", BROKEN)
def test_what_fails_on_import_is_found(kind):
    changes, words = BROKEN[kind]
    found = faults(changes)
    assert words in "\n".join(map(str, found))
    assert {fault.path for fault in found} <= {*failing_modules(changes)}


@pytest.mark.parametrize("kind", WORKING)
def test_what_can_be_imported_passes(kind):
    assert failing_modules(WORKING[kind]) == []
    assert faults(WORKING[kind]) == []


def test_what_cannot_be_read_may_have_any_name():
    stock = STOCK | {"kit/_C.abi3.so": "", "kit/newer.py": "def f[[T]](): ...\n", "ns/a.py": ""}
    imports = "from kit._C import op\nimport kit._C.ops\nfrom kit.newer import g\nimport ns.other"
    assert faults(new(imports), stock) == []


def test_annotations_are_lazy_from_python_3_14():
    assert [len(faults(new("x: Gone"), python=python)) for python in ("3.13", "3.14")] == [1, 0]


def test_a_fault_that_upstream_has_too_passes():
    stock = STOCK | {"kit/old.py": "import kit.gone\nfrom kit.base import os\n"}
    assert faults({"kit/old.py": "X = 1\nimport kit.gone\n"}, stock) == []
    assert faults({"kit/old.py": None, "kit/moved.py": stock["kit/old.py"]}, stock) == []
    assert faults(edit("base", "import os\n", ""), stock) == []
    assert len(faults(new("import kit.gone"), stock)) == 1


STATEMENTS = [
    *("{x} = 1", "{x} = {y}", "class {x}: z = {y}", "def {x}(z={y}): ...", "import kit.{m}"),
    *("from kit.{m} import {x}", "from .{m} import {x} as {y}", "from .{m} import *"),
    *("from . import {m}", "from . import {m}\n{x} = {m}.{y}", "__all__ = ['{x}']"),
    *("try: from .{m} import {x}\nexcept ImportError: {y} = 1", "if 0: {x} = {y}"),
    *("from . import {m}\n{m}.{x} = 1", "def f():\n global {x}\n {x} = 1\nf()"),
]
NAMES = st.sampled_from("AB")
LINES = st.builds(
    str.format, st.sampled_from(STATEMENTS), x=NAMES, y=NAMES, m=st.sampled_from("abc")
)


@given(st.fixed_dictionaries({f"kit/{name}.py": st.lists(LINES, max_size=4) for name in "ab"}))
def test_a_module_that_python_imports_is_never_refused(modules):
    changes = {path: "\n".join(lines) + "\n" for path, lines in modules.items()}
    assert {fault.path for fault in faults(changes)} <= {*failing_modules(changes)}
