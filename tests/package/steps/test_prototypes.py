import pytest

from enginekiln.steps.native.prototypes import differs_for

HEADER = b"""#pragma once
struct Plan { virtual int size(); };
int used(int x);
std::tuple<at::Tensor, int> other(const at::Tensor& x, std::optional<int> y = std::nullopt);
"""


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        (b"int used", b"// A comment; {\nvoid added();\nint used", False),
        (b"const at::Tensor& x", b"at::Tensor x,\n  bool z", False),
        (b"int x", b"long x", True),
        (b"int used", b"int used(float);\nint used", True),
        (b"virtual", b"virtual void first(); virtual", True),
        (b"int used", b"#define used other\nint used", True),
        (b"int used", b"#if 0\nvoid added();\n#endif\nint used", True),
        (b"int used", b"inline int added() { return 1; }\nint used", True),
        (b"int used", b"static Registrar added(1);\nint used", True),
        (b"int used", b"static Registrar added(name);\nint used", True),
        (b"int used", b"REGISTER(added);\nint used", True),
    ],
)
def test_only_prototypes_of_unused_functions_do_not_count(old, new, differs):
    assert differs_for(b"f(used(1));", HEADER, HEADER.replace(old, new)) == differs
