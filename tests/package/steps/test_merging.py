"""SGLang's prebuilt kernels for several architectures, in one wheel."""

import json

import pytest
from support import toy

from enginekiln.base.errors import InputError
from enginekiln.steps.prebuilt.packing import merge_wheels


def part(folder, key):
    folder.mkdir()
    index = json.dumps({key: {"library": "rope.so", "sources": {"rope.cu": "0"}}})
    files = {"__init__.py": "LOOKUP = 1\n", "index.json": index, "rope.so": folder.name}
    return toy.write_wheel(folder, {f"own/{name}": data for name, data in files.items()}, "own")


def test_each_key_still_leads_to_its_own_library(tmp_path):
    parts = [part(tmp_path / arch, f"rope for {arch}") for arch in ("sm89", "sm120")]
    merge_wheels(wheels=parts, file=parts[0].name, out=tmp_path)
    files = toy.members(tmp_path / parts[0].name)
    found = {
        k: files[f"own/{v['library']}"] for k, v in json.loads(files["own/index.json"]).items()
    }
    assert found == {"rope for sm89": b"sm89", "rope for sm120": b"sm120"}
    assert files["own/__init__.py"] == b"LOOKUP = 1\n"


def test_one_key_for_two_architectures_is_refused(tmp_path):
    parts = [part(tmp_path / arch, "rope") for arch in ("sm89", "sm120")]
    with pytest.raises(InputError, match="Build a bundle for each"):
        merge_wheels(wheels=parts, file=parts[0].name, out=tmp_path)
