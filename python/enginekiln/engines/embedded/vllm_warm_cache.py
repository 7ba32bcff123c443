"""Puts what vLLM would find out about its model classes into its cache, unless they have changed.

This file is the `__init__` of the package `vllm_prebuilt`, so it imports nothing from enginekiln.
"""

import functools
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path


def install(cache_root: Path, site: Path) -> None:
    """Write each answer whose sources in `site` are unchanged into vLLM's cache, once."""

    @functools.cache
    def sha256(name: str) -> str | None:
        path = site / name
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None

    folder = cache_root / "modelinfos"
    done = folder / ".seeded"
    # vLLM does without its cache, so one that cannot be written is no error.
    with suppress(OSError):
        if done.exists():
            return
        folder.mkdir(parents=True, exist_ok=True)
        for name, entry in json.loads(Path(__file__).with_name("index.json").read_bytes()).items():
            if all(sha256(source) == digest for source, digest in entry["sources"].items()):
                scratch = folder / f".{os.urandom(8).hex()}"
                scratch.write_text(entry["text"])
                scratch.replace(folder / name)
        done.touch()
