"""`python -m yue2_kernels`, run as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
from support.yue2 import SITE, pipeline
from yue2_model import song

# The tests' packages lack soundfile, which YuE2 needs only to write the audio.
SOUNDFILE = "def write(path, audio, *_, **__): path.write_bytes(audio.tobytes())"


def test_it_takes_yue2s_arguments_and_saves_the_model_for_the_next_run(tmp_path):
    pipe = pipeline()
    (tmp_path / "soundfile.py").write_text(SOUNDFILE)
    (tmp_path / "request.json").write_text(json.dumps(song(10, 40)))
    command = [sys.executable, "-m", "yue2_kernels", "generate", "--request", "request.json"]
    command += ["--model", pipe.model_dir, "--vae", pipe.vae_dir, "--seed", "3"]
    command += ["--device", str(pipe.device), "--saved", "int8.safetensors"]
    path = os.pathsep.join(map(os.path.abspath, [SITE, *sys.path]))
    for words in (["--output", "first", "--mode", "int8"], ["--output", "second"]):
        env = os.environ | {"PYTHONPATH": path}
        subprocess.run([*command, *words], cwd=tmp_path, env=env, check=True)

    first, second = tmp_path / "first/song", tmp_path / "second/song"
    assert len(np.load(first / "semantic.npy")) == 40
    assert (first / "audio.flac").read_bytes() == (second / "audio.flac").read_bytes()
    assert json.loads((second / "config.json").read_text())["yue2_kernels"]["mode"] == "int8"
    assert "mot_load_seconds" not in (second / "result.json").read_text()
