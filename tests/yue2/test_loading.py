import inspect

import pytest
import torch
from support.entries import ENTRIES, arguments, as_tuple, entry
from torch._subclasses import FakeTensorMode

import yue2_kernels
from yue2_kernels import reference
from yue2_kernels.kernels import loading


@pytest.mark.parametrize("name", ENTRIES)
def test_fakes_give_the_references_shapes(name):
    given = arguments(name, "cpu")
    expected = as_tuple(getattr(reference, name)(**given))
    with FakeTensorMode() as mode:
        fakes = {k: mode.from_tensor(v) if torch.is_tensor(v) else v for k, v in given.items()}
        found = as_tuple(entry(name)(**fakes))
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]


@pytest.mark.parametrize("name", ENTRIES)
def test_cpu_tensors_are_refused_by_name(name):
    first = next(iter(inspect.signature(entry(name)).parameters))
    with pytest.raises(RuntimeError, match=f": {first} must be on a CUDA device"):
        entry(name)(**arguments(name, "cpu"))


def test_a_folder_for_the_gpu_comes_first(monkeypatch, tmp_path):
    for name in ("fast", "fast-sm120", "rms"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(loading, "_FOLDERS", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (12, 0))
    assert [yue2_kernels.kernel_dir(name).name for name in ("fast", "rms")] == ["fast-sm120", "rms"]
    with pytest.raises(ValueError, match="no kernel folder 'slow'"):
        yue2_kernels.kernel_dir("slow")
