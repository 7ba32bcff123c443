"""What vLLM 0.31 added around the selector: other speculators, other models, a fused kernel."""

import importlib

import pytest
from support import dflash2
from support.dflash2 import VARIABLE
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspine.speculator import DSpineSpeculator
from vllm.v1.worker.gpu.spec_decode.lilicorr.speculator import LiLiCorrSpeculator


@pytest.mark.parametrize(("kind", "top_k"), [(LiLiCorrSpeculator, 5), (DSpineSpeculator, 7)])
def test_other_speculators_keep_their_own_value(monkeypatch, kind, top_k):
    monkeypatch.setenv(VARIABLE, "24")
    assert dflash2.speculator(monkeypatch, kind, dflash2.checkpoint()).top_k == top_k


@pytest.mark.needs_patch(raises=AssertionError)
@pytest.mark.parametrize("vendor", ["nvidia", "amd"])
def test_beam_models_follow_the_override(vllm_config, monkeypatch, vendor):
    monkeypatch.setenv(VARIABLE, "24")
    module = importlib.import_module(f"vllm.models.beam.{vendor}.dflash2")
    model = module.DFlash2BeamModel(vllm_config=dflash2.engine_config(dflash2.checkpoint()))
    assert model.candidate_selector.top_k == 24


@pytest.mark.needs_patch(raises=pytest.fail.Exception)
def test_tiles_that_overflow_shared_memory_are_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "65")
    with pytest.raises(ValueError, match="at most 64"):
        dflash2.speculator(monkeypatch, DFlash2Speculator, dflash2.checkpoint(rank=256))
