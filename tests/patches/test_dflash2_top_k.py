import pytest
import torch
from support import dflash2
from support.dflash2 import CHECKPOINT_TOP_K, VARIABLE
from vllm import envs
from vllm.model_executor.models import qwen3_dflash2
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator


def build_selector(monkeypatch):
    def base_init(self, **_):
        torch.nn.Module.__init__(self)
        self.config = dflash2.checkpoint()

    monkeypatch.setattr(qwen3_dflash2.DFlashQwen3Model, "__init__", base_init)
    config = dflash2.engine_config(dflash2.checkpoint())
    return qwen3_dflash2.DFlash2Qwen3Model(vllm_config=config).candidate_selector


def build_score_buffer(monkeypatch):
    built = dflash2.speculator(monkeypatch, DFlash2Speculator, dflash2.checkpoint())
    return built.candidate_sampler.scores if hasattr(built, "top_k") else built._selector_scores


@pytest.mark.parametrize(
    ("value", "top_k"),
    [
        (None, CHECKPOINT_TOP_K),
        ("", CHECKPOINT_TOP_K),
        ("0", CHECKPOINT_TOP_K),
        pytest.param("24", 24, marks=pytest.mark.needs_patch(raises=AssertionError)),
    ],
)
def test_the_model_scores_as_many_candidates_as_the_speculator_holds(
    vllm_config, monkeypatch, value, top_k
):
    if value is not None:
        monkeypatch.setenv(VARIABLE, value)
    selector, buffer = build_selector(monkeypatch), build_score_buffer(monkeypatch)
    monkeypatch.setattr(selector.hidden_projection, "forward", lambda hidden: hidden[..., :8])
    candidates = torch.zeros(buffer.shape, dtype=torch.int64)
    scores = selector.forward(candidates, buffer, torch.ones(2, 3, 16), torch.tensor([1, 2]))
    assert scores.shape == (2, 3, top_k, top_k)


@pytest.mark.needs_patch(raises=pytest.fail.Exception)
@pytest.mark.parametrize("build", [build_selector, build_score_buffer])
@pytest.mark.parametrize("value", ["-4", "many", "1.5", "257"])
def test_a_bad_value_stops_start_up(vllm_config, monkeypatch, build, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE}={value} is"):
        build(monkeypatch)


@pytest.mark.needs_patch(raises=AssertionError)
def test_the_value_is_part_of_the_compile_cache_key(monkeypatch):
    unset = envs.compile_factors()
    monkeypatch.setenv(VARIABLE, "0")
    assert envs.compile_factors() == unset
    monkeypatch.setenv(VARIABLE, "32")
    assert envs.compile_factors() != unset
