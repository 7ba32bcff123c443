import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import fatbins

from enginekiln.base.errors import InputError
from enginekiln.gpu.arch import ARCHITECTURES, parse_arch
from enginekiln.gpu.nvidia import fatbin, ptx

# From the compatibility rules of NVIDIA's programming guide.
RUNS_ON = {
    "sm_75": "",
    "sm_80": "80 86 89",
    "sm_86": "86 89",
    "sm_87": "",
    "sm_89": "89",
    "sm_90": "90",
    "sm_90a": "90",
    "sm_100f": "100",
    "sm_103": "",
    "sm_120": "120 121",
    "sm_120a": "120",
    "sm_120f": "120 121",
    "sm_121a": "121",
    "compute_80": "80 86 89 90 100 120 121",
    "compute_90": "90 100 120 121",
    "compute_90a": "90",
    "compute_100f": "100",
    "compute_121": "121",
}


@given(st.lists(st.lists(st.sampled_from(list(RUNS_ON)), max_size=6), max_size=4))
def test_pruning_keeps_what_the_driver_could_pick_and_moves_no_container(containers):
    original = fatbins.library(*containers)
    for arch in ARCHITECTURES:
        expected = []
        for targets in containers:
            runnable = [t for t in targets if str(arch)[2:] in RUNS_ON[t].split()]
            expected.append([t for t in runnable if t.startswith("sm")] or runnable)
        data = bytearray(original)
        assert fatbin.prune(data, (arch,), "x.so") == (expected != containers)
        assert fatbins.targets_in(data) == [target for kept in expected for target in kept]
        assert len(data) == len(original)
        offset = 64
        for targets, kept in zip(containers, expected, strict=True):
            assert data.startswith(fatbins.container(kept), offset)
            offset += len(fatbins.container(targets))
        assert not fatbin.prune(data, (arch,), "x.so")


@given(st.lists(st.lists(st.sampled_from(list(RUNS_ON)), max_size=6), max_size=4))
def test_cubins_take_the_place_of_the_ptx_that_the_driver_would_compile(containers):
    for arch in ARCHITECTURES:
        data, native = bytearray(fatbins.library(*containers)), f"sm_{str(arch)[2:]}"
        runnable = [
            [t for t in targets if str(arch)[2:] in RUNS_ON[t].split()] for targets in containers
        ]
        expected = [
            [t for t in own if t.startswith("sm")] or [native] * bool(own) for own in runnable
        ]
        needed = ptx.needed(data, (arch,), "x.so")
        cubins = {ptx.cubin_name(code, gpu): fatbins.container([native]) for gpu, code in needed}
        ptx.replace_with_cubins(data, (arch,), cubins, "x.so")
        fatbin.prune(data, (arch,), "x.so")
        assert fatbins.targets_in(data) == [target for kept in expected for target in kept]


def test_ptx_stays_where_its_cubin_has_no_room(capsys):
    data, archs = bytearray(fatbins.library(["compute_80"], ["sm_90"])), (parse_arch("sm90"),)
    ((gpu, code),) = ptx.needed(data, archs, "x.so")
    assert not ptx.replace_with_cubins(
        data, archs, {ptx.cubin_name(code, gpu): fatbins.container(["sm_90"] * 2)}, "x.so"
    )
    assert fatbins.targets_in(data) == ["compute_80", "sm_90"]
    assert "x.so has no room for 1" in capsys.readouterr().err


@pytest.mark.parametrize("offset", [64, 72, 64 + 16 + 8, 0x29])
def test_damaged_gpu_code_is_refused(offset):
    data = bytearray(fatbins.library(["sm_80"]))
    data[offset] = 0xFF
    with pytest.raises(InputError, match=r"GPU code of x\.so"):
        fatbin.prune(data, (parse_arch("sm80"),), "x.so")


@pytest.mark.parametrize("text", ["sm120", "sm_120", "120", "12.0", "SM_120"])
def test_architecture_spellings(text):
    assert str(parse_arch(text)) == "sm120"
