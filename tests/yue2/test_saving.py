"""Saving and loading, with one full-width layer on the CPU."""

import copy
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.yue2 import pipeline, relative_error

import yue2_kernels as yk
from yue2_kernels.pipeline.conversion import convert
from yue2_kernels.pipeline.saved_models import load_quantized

# No head is converted, so the vocabulary can be small.
SIZES = {"device": "cpu", "layers": 1, "vocab_size": 64, "max_latent_frames": 8}
FLAGS = frozenset({"w4a8", "int8_embed", "nar_int8"})
TOKENS = torch.tensor([[5, 60, 7]])


@pytest.fixture(scope="module")
def converted():
    pipe = pipeline(**SIZES)
    yk.quantize_model(pipe._load_model(), w4a8=True)
    convert(pipe._model, FLAGS)
    return pipe


@pytest.fixture(scope="module")
def saved(converted, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "a model.safetensors"
    yk.save_quantized(converted, str(path))
    assert list(path.parent.iterdir()) == [path]
    return path


@torch.no_grad()
def test_a_loaded_model_is_the_saved_one(converted, saved):
    model = load_quantized(pipeline(**SIZES), saved, FLAGS)
    logits = model(TOKENS, use_cache=False).logits
    assert torch.equal(logits, converted._model(TOKENS, use_cache=False).logits)
    stock = pipeline(**SIZES)._load_model()
    assert 0 < relative_error(logits, stock(TOKENS, use_cache=False).logits) < 0.107
    assert not any(t.is_meta for t in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def test_a_saved_model_replaces_a_loaded_one_but_not_a_merged_lora(saved):
    pipe = pipeline(**SIZES)
    weight = pipe._load_model().model.layers[0].nar_mlp.up_proj.weight
    assert load_quantized(pipe, saved, FLAGS) is not pipe._model
    weight.data = weight + 0.01
    with pytest.raises(ValueError, match=r"nar_mlp\.up_proj\.weight was changed after loading"):
        load_quantized(pipe, saved, FLAGS)


def rewritten(saved, path, tensors=None, **metadata):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata() | metadata
    changed = load_file(saved) | (tensors or {})
    save_file({k: v for k, v in changed.items() if v is not None}, path, metadata)


def cut_short(saved, path):
    with open(shutil.copy(saved, path), "r+b") as file:
        file.truncate(10**6)


FAULTS = {
    "cannot be read .*No such file": lambda saved, path: None,
    "cannot be read": cut_short,
    "cannot be read .": lambda saved, path: path.mkdir(),
    "has the format None": lambda saved, path: save_file({"a": torch.ones(1)}, path),
    "has the format 'yue2_kernels 2'": lambda *a: rewritten(*a, format="yue2_kernels 2"),
    r"holds \['w4a8'\], and this mode needs": lambda *a: rewritten(*a, conversions="w4a8"),
    "was made from other weights": lambda *a: rewritten(*a, source="{}"),
    "has nothing for w4a8.tiles": lambda *a: rewritten(*a, {"w4a8.tiles": None}),
    r"has torch.float32 \[3\] for model.norm.weight, where this model has torch.bfloat16 \[2048": (
        lambda *a: rewritten(*a, {"model.norm.weight": torch.ones(3)})
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_another_file_is_refused_with_the_fix(saved, tmp_path, message):
    FAULTS[message](saved, tmp_path / "other")
    with pytest.raises(ValueError, match=f"other {message}.*write it with save_quantized"):
        load_quantized(pipeline(**SIZES), tmp_path / "other", FLAGS)


def test_a_failed_save_leaves_the_old_file(converted, tmp_path, monkeypatch):
    def disk_full(_tensors, path, _metadata):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (old := tmp_path / "model.safetensors").write_text("old")
    monkeypatch.setattr("safetensors.torch.save_file", disk_full)
    with pytest.raises(ValueError, match="No space left"):
        yk.save_quantized(converted, old)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_cannot_be_saved_is_told_why(converted, tmp_path):
    with pytest.raises(ValueError, match="among YuE2's own files"):
        yk.save_quantized(converted, converted.model_dir / "model.safetensors")
    with pytest.raises(ValueError, match="No such file or directory"):
        yk.save_quantized(converted, tmp_path / "missing/model.safetensors")
    with pytest.raises(ValueError, match="INT8 or W4A8 mode first"):
        yk.save_quantized(pipeline(**SIZES), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="converted to w4a8, and w4a4 is made from the original"):
        yk.quantize_model(copy.copy(converted._model))
