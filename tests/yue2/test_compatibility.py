"""Programs and files of earlier users keep working."""

import inspect
import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from support.yue2 import relative_error
from yue2.pipeline import YuE2Pipeline

import yue2_kernels as yk
from yue2_kernels.pipeline.saved_models import load_quantized

RELEASE = Path(__file__).with_name("46859d1")
# What the manual of commit 46859d1 shows.
RELEASED_CALLS = """
accelerate(pipe, mode, warm=, quant_config=, saved=)
accelerate(pipe)
apply_mode(pipe, model, name, warm=)
generate_songs(pipe, songs)
generate_tokens(model, prefix, sampling, seed, phase, negative=, cfg_scale=, on_token=)
GraphDecoder(model, prefixes, max_tokens, capture=, attention_backend=, fuse_projections=, phase=)
install(model, profile, fuse_rms_quant=)
install_epi_add(model, enabled)
install_int8_embed(model)
install_int8_heads(model, drop_bf16=)
install_w4_heads(model, quant_config, drop_bf16=)
kernel_dir(name)
quantize_model(model, w4a8=)
save_quantized(pipe, path)
"""
RELEASED_ENTRIES = {
    "kernel": "rmsnorm rope swiglu qkv_decode",
    "rms_kernel": "rmsquant",
    "fused_kernel": "fused_gemv fused_gemv2 gemv_w4a4 rmsquant_add wq_rms wq_plain wq_swiglu "
    "quantize_rows_int8 gemv_w8a8",
    "decode_kernel": "attend attention_scratch sample decode_token token_scratch",
    "acoustic_kernel": "quantize_fp8 snake",
}
# The runtime that ships with OrbitQuant's YuE2 model has these, and its callers rely on them.
ORBITQUANT_RUNTIME = {
    "plain_project_fused": "(x, linear, virtual_threads=None)",
    "plain_project2": "(x, linear, virtual_threads=None)",
    "oproj_project": "(h, linear, residual=None)",
    "down_project": "(projected, linear, residual=None)",
    "rms_project": "(x, norm, linear)",
    "rms_project2": "(x, h, norm, linear)",
    "install_fused_gemv": "(model, enabled=True, virtual_threads=None)",
    "install_wq": "(model, rms=False, oproj=False, down=False)",
    "install_nar_compile": "(model, enabled=True)",
    "use_w8a8_head_kernel": "(enabled=True, model=None)",
    "install_triton_quant": "(model, names=('self_attn.o_proj',), enabled=True)",
}


@pytest.mark.parametrize("call", RELEASED_CALLS.strip().splitlines())
def test_a_documented_call_is_accepted(call):
    name, arguments = call.rstrip(")").split("(")
    words = arguments.split(", ")
    positional = [word for word in words if "=" not in word]
    signature = inspect.signature(getattr(yk, name))
    bound = signature.bind(*positional, **{word[:-1]: word for word in words if "=" in word})
    assert [bound.arguments[word] for word in positional] == positional


def test_the_documented_entries_and_modes_exist():
    for loader, names in RELEASED_ENTRIES.items():
        assert set(names.split()) <= set(dir(getattr(yk, loader)()))
    modes = {"off", "exact", "fast", "lowmem", "turbo", "w4a8", "w4a8_fp8", "w4a8_small"}
    assert modes <= yk.MODES.keys()


@pytest.mark.parametrize("name", ORBITQUANT_RUNTIME)
def test_a_function_of_orbitquants_runtime_has_its_signature(name):
    parameters = inspect.signature(getattr(yk, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == ORBITQUANT_RUNTIME[name]


@torch.no_grad()
def test_a_model_that_the_release_saved_gives_the_releases_outputs(tmp_path):
    saved = tmp_path / "saved.safetensors"
    with lzma.open(RELEASE / "saved.safetensors.xz") as packed, saved.open("wb") as out:
        shutil.copyfileobj(packed, out)
    # The BF16 files are not kept, and loading needs only their config and their hashes.
    pipe = object.__new__(YuE2Pipeline)
    pipe.model_dir, pipe.weights, pipe._model = RELEASE, {"mot": "hashes"}, None
    model = load_quantized(pipe, saved, yk.MODES["w4a8_small"])
    saved.unlink()

    expected = json.loads((RELEASE / "outputs.json").read_text())
    model.lm_head._semantic_phase = True
    tokens = torch.tensor([[151860, 151861, 151865]])
    logits = model(tokens, use_cache=False).logits[0, :, 151852:151855]
    latents = model.model.layers[0].nar_mlp(model.model.embed_tokens(tokens) * 40)[0, :, :3]
    # Another CPU may add BF16 products in another order.
    assert relative_error(logits, expected["logits"]) < 0.02
    assert relative_error(latents, expected["nar_mlp"]) < 0.02
