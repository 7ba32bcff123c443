"""Each promise is broken in a built wheel, and the audit must say so."""

import zipfile

import pytest
from support import toy

from enginekiln.base.errors import InputError
from enginekiln.gpu.arch import parse_arch
from enginekiln.lanes.target import Target
from enginekiln.steps.assembly import patch_wheel, prune_wheel
from enginekiln.steps.audit import audit
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.wheel import Wheel

SM120 = parse_arch("sm120")
LIBRARY = "vllm/_C.abi3.so"


@pytest.fixture
def wheels(tmp_path):
    upstream = toy.publish(tmp_path)
    with Wheel(upstream) as wheel:
        pruned = prune_wheel(wheel, (SM120,), tmp_path / "pruned")
    with Wheel(pruned) as wheel:
        built = patch_wheel(wheel, Overlay({}, patch_set="p1"), [], tmp_path / "built", "p1")
    return upstream, pruned, built


def run_audit(path, parent, arch=SM120):
    with Wheel(parent) as source:
        audit(path, source, Target().on(arch))


def empty_first_container(data):
    return data[:72] + bytes(8 + 3 * 96) + data[80 + 3 * 96 :]


FAULTS = {
    "content": ("engine.py", lambda data: data + b"#", "does not match its RECORD row"),
    "dropped": ("engine.py", lambda _: None, "in RECORD only"),
    "record": ("RECORD", lambda data: data.partition(b"\n")[2], "missing from RECORD"),
    "tag": ("WHEEL", lambda data: data.replace(b"manylinux_2_28", b"linux"), "tag list"),
    "version": ("METADATA", lambda data: data.replace(b"+sm120", b"+sm90"), "METADATA's version"),
    "manifest": ("enginekiln.json", lambda _: None, "no manifest"),
    "unlisted": ("enginekiln.json", lambda data: data.replace(b"_C.abi3", b"_D"), "the manifest"),
    "guard": ("__init__.py", lambda _: b"", "does not import the GPU check"),
    "unpruned": (LIBRARY, lambda _: toy.WHEEL_ONLY[LIBRARY], "cannot run: sm_80 sm_90a"),
    "overpruned": (LIBRARY, empty_first_container, "lost the last image"),
}


@pytest.mark.parametrize("step", [1, 2], ids=["pruned", "patched"])
@pytest.mark.parametrize(("suffix", "change", "finding"), FAULTS.values(), ids=FAULTS)
def test_a_broken_promise_fails(wheels, step, suffix, change, finding):
    path, parent = wheels[step], wheels[step - 1]
    run_audit(path, parent)
    files = toy.members(path)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            if (content := change(data) if name.endswith(suffix) else data) is not None:
                archive.writestr(name, content)
    with pytest.raises(InputError, match=finding):
        run_audit(path, parent)


def test_another_architecture_fails(wheels):
    with pytest.raises(InputError, match="architecture is sm120, not sm90"):
        run_audit(wheels[2], wheels[1], parse_arch("sm90"))
