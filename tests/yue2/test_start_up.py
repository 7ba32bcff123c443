"""`quick_start`, and the command line as far as it goes without a GPU."""

import hashlib
import json
import shutil

import pytest
import yue2_model
from support.yue2 import pipeline
from yue2 import cli, storage

import yue2_kernels as yk
from yue2_kernels.__main__ import main


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 8, "max_latent_frames": 8}
    return shutil.copytree(pipeline("cpu", 1, **sizes).model_dir.parent, tmp_path / "copy")


def test_a_quick_start_finds_the_same_hashes_and_leaves_yue2_as_it_was(folder):
    (folder / "model/empty.safetensors").touch()
    stock = storage.sha256_file
    with yk.quick_start():
        pipe = yue2_model.pipeline(folder, device="cpu")
    assert storage.sha256_file is stock
    assert pipe.weights == yue2_model.pipeline(folder, device="cpu").weights


def test_a_quick_start_still_refuses_damaged_weights(folder):
    files = {"model.safetensors": {"sha256": hashlib.sha256(b"other").hexdigest()}}
    (folder / "model/weights_manifest.json").write_text(json.dumps({"files": files}))
    with pytest.raises(ValueError, match="integrity failed"), yk.quick_start():
        yue2_model.pipeline(folder, device="cpu")


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--mode", "int8"], "needs an NVIDIA GPU"), (["--lyrics-file", "missing"], "No such file")],
)
def test_the_command_reports_a_failure_in_one_line(folder, words, message, monkeypatch):
    for name in ("parser", "get_pipe"):  # `main` replaces them for good.
        monkeypatch.setattr(cli, name, getattr(cli, name))
    paths = ["--model", folder / "model", "--vae", folder / "vae", "--output", folder / "out"]
    assert message in main(["generate", "--device", "cpu", "--quiet", *map(str, paths), *words])
    assert not (folder / "out").exists()
