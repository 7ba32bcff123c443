"""What a wheel's name needs, held against the `packaging` library."""

from hypothesis import given
from hypothesis import strategies as st
from packaging import tags

from enginekiln.wheels.tags import glibc_minor, python_for

MINORS = st.integers(8, 15)
TAGS = ["cp3{}-abi3", "cp3{0}-cp3{0}", "cp3{}-none", "py3{}-none", "py3-none", "py2.py3-none"]


@given(st.sampled_from(TAGS), MINORS, MINORS)
def test_the_python_is_the_wanted_one_if_the_wheel_installs_on_it(form, own, wanted):
    tag, python, systems = f"{form.format(own)}-linux_x86_64", f"cp3{wanted}", ["linux_x86_64"]
    supported = {
        *tags.cpython_tags((3, wanted), [python], systems),
        *tags.compatible_tags((3, wanted), python, systems),
    }
    expected = wanted if supported & tags.parse_tag(tag) else own
    assert python_for(f"name-1.0-{tag}.whl", f"3.{wanted}") == f"3.{expected}"


def test_the_oldest_glibc_of_several_tags_counts():
    names = {
        "manylinux_2_35_x86_64": 35,
        "manylinux2014_x86_64.manylinux_2_39_x86_64": 17,
        "any": 0,
    }
    assert {name: glibc_minor(f"a-1-py3-none-{name}.whl") for name in names} == names
