"""Reading C++ names and Arm's and x86's addresses, against their specifications."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginekiln.steps.native.joining import names
from enginekiln.steps.native.joining.machines import INSTRUCTION_SETS

identifiers = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,20}", fullmatch=True)


@given(st.lists(identifiers, min_size=1, max_size=4), st.sampled_from(["", "IiE", "I3fooE"]))
def test_a_name_has_its_scopes_and_none_of_its_parameters(scopes, arguments):
    encoded = "".join(f"{len(part)}{part}" for part in scopes) + arguments
    assert names.parts(f"_ZN{encoded}E3bar" if scopes[1:] else f"_Z{encoded}3bar") == scopes


@pytest.mark.parametrize(
    ("symbol", "is_special"),
    [
        ("_ZN4vllm5ShapeC2Ev", True),  # vllm::Shape::Shape()
        ("_ZN5ShapeD1Ev", True),  # Shape::~Shape()
        ("_ZNK5ShapeltERKS_", True),  # Shape::operator<(Shape const&) const
        ("_ZeqRK5ShapeS1_", True),  # operator==(Shape const&, Shape const&)
        ("_ZN4vllm5Shape4sizeEv", False),  # vllm::Shape::size()
        ("_Z5scaleii", False),  # scale(int, int)
        ("scale", False),
    ],
)
def test_operators_and_constructors_are_told_from_named_functions(symbol, is_special):
    assert names.is_special(symbol) == is_special


@pytest.mark.parametrize("cpu", INSTRUCTION_SETS)
@given(st.integers(0, 1 << 26), st.integers(0, 1 << 26))
def test_a_jump_uses_its_pointer(cpu, address, pointer):
    machine = INSTRUCTION_SETS[cpu]
    assert (8 * pointer, True) in machine.uses(machine.jump(4 * address, 8 * pointer), 4 * address)


@given(st.integers(-(1 << 24), 1 << 24))
def test_a_call_is_found_in_both_directions(words):
    start = 1 << 27
    calls = {
        "x86_64": b"\xe8" + struct.pack("<i", 4 * words - 5),
        "aarch64": struct.pack("<I", 0x94000000 | words & 0x3FFFFFF),
    }
    for cpu, code in calls.items():
        target, machine = start + 4 * words, INSTRUCTION_SETS[cpu]
        assert (target, False) in machine.uses(code, start)
        assert (target, False) in machine.uses(machine.branch(start, target), start)
