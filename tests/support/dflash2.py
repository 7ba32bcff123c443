"""Builds DFlash2's classes from a checkpoint's configuration, without weights or a GPU."""

from types import SimpleNamespace

import torch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

VARIABLE = "RADIANCE_DFLASH_SELECTOR_TOPK"
CHECKPOINT_TOP_K = 16


def checkpoint(rank=8):
    draft = {"selector_top_k": CHECKPOINT_TOP_K, "selector_rank": rank, "target_layer_ids": [0]}
    return SimpleNamespace(
        dflash_config=draft | {"lilicorr_candidate_topk": 5, "transition_top_k": 7},
        hidden_size=16,
        vocab_size=1024,
        num_hidden_layers=0,
        rms_norm_eps=1e-6,
    )


def engine_config(config):
    draft = SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=config))
    return SimpleNamespace(
        model_config=SimpleNamespace(dtype=torch.float32), speculative_config=draft
    )


def speculator(monkeypatch, kind, config):
    def base_init(self, *_):
        self.draft_model_config = SimpleNamespace(hf_config=config)
        self.max_num_reqs, self.num_query_per_req, self.num_speculative_steps = 2, 4, 3
        self.dtype = torch.float32

    monkeypatch.setattr(DFlashSpeculator, "__init__", base_init)
    return kind(engine_config(config), torch.device("cpu"))
