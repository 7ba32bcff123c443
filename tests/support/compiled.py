"""Wheels whose extensions we compiled."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support.runfiles import runfile


def compiled_wheel():
    wheel = runfile("VLLM_WHEEL")
    assert ".compiled-" in wheel.name, "this test needs the flag --compile_extensions"
    return wheel


def differing_samples(ours, upstream, absent=()):
    """Of two results of `run_samples`. `absent` are the ops that the release lacks."""
    # Machete is Hopper's, FP8 needs Ada, and Blackwell has no INT8 product.
    absent += () if os.environ["GPU_ARCH"] == "sm90" else ("machete_mm", "mm fp8", "mm int8")
    failed = {name: result for name, result in upstream.items() if "error" in result}
    assert not [name for name in failed if not name.endswith(absent)], failed
    return [name for name in upstream if ours[name].get("digest") != upstream[name].get("digest")]


def registered(wheel, name, folder):
    """The ops of one extension, with their schemas and the devices that they are for."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [n for n in archive.namelist() if n.startswith(f"vllm/{name}.")])
    script = Path(__file__).with_name("probes") / "registered.py"
    command = [sys.executable, script, runfile("DRIVER"), folder / "vllm", name]
    return json.loads(subprocess.check_output(command).splitlines()[-1])
