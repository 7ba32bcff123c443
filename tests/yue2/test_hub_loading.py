"""Hugging Face's `kernels`, whichever release this target pins, loads a copied folder."""

import inspect
import shutil
import sys

import kernels
import pytest
import torch
from support.yue2 import SITE


@pytest.mark.parametrize(
    ("folder", "name"), [("fast", "rope"), ("rms", "rmsquant"), ("fused", "wq_rms")]
)
def test_a_folder_loads_alone_and_twice(tmp_path, folder, name):
    named = "package_name" in inspect.signature(kernels.get_local_kernel).parameters
    for copy in ("first", "second"):
        path = shutil.copytree(SITE / "yue2_kernels/kernels" / folder, tmp_path / copy)
        function = getattr(kernels.get_local_kernel(path, *["yue2_qkv_fused"] * named), name)
        parameters = inspect.signature(function).parameters
        with pytest.raises(RuntimeError, match="x must be on a CUDA device"):
            function(*(0.0 if "eps" in key else torch.ones(1) for key in parameters))
    assert "yue2_kernels" not in sys.modules
