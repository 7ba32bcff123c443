"""Chooses which files of a launch's caches go into a kernel cache, and packs them."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_secret_setting
from enginekiln.base.text import encode
from enginekiln.engines.embedded.jit_isolation import Cache
from enginekiln.engines.embedded.kernel_cache import FORMAT, HERE, INDEX, LAUNCH, cute_digest
from enginekiln.engines.engine import Engine

_TEMPORARY = re.compile(r"(.*/)?(te?mp|locks?|__pycache__)(/.*)?|.*\.(lock|tmp|log)")
# Its other files are those of modules, which a bundle builds from their sources.
_FLASHINFER = r".*_cute_dsl/.*"
_HUB_TOKEN = rb"\bhf_[A-Za-z0-9]{34}\b"
_SHORTEST_SECRET = 8  # Machine code holds any shorter text by chance.


def collect(engine: Engine, caches: Mapping[str, Cache]) -> dict[str, bytes]:
    """Read the files to keep, each named `PART/PATH`. Nothing else of an engine's cache is kept."""
    assert engine.cache_files
    patterns = {
        "engine": {
            "engine": engine.cache_files.for_any_launch,
            LAUNCH: engine.cache_files.for_this_launch,
        },
        "flashinfer": {"flashinfer": _FLASHINFER},
    }
    files = {}
    for name, cache in caches.items():
        parts = patterns.get(name, {name: ".*"})
        for path in sorted(filter(Path.is_file, cache.folder.rglob("*"))):
            inner = path.relative_to(cache.folder).as_posix()
            part = next((part for part in parts if re.fullmatch(parts[part], inner)), None)
            if part and not _TEMPORARY.fullmatch(inner) and not path.is_symlink():
                data = path.read_bytes()
                if path.suffix == ".json":  # Triton lists a kernel's files by their whole paths.
                    data = data.replace(json.dumps(str(cache.folder))[1:-1].encode(), HERE.encode())
                files[f"{part}/{inner}"] = data
    return files


def relocatable_sources(calls: Iterable[Mapping[str, Any]], site: Path) -> dict[str, list[str]]:
    """List the sources behind each of FlashInfer's CuTe DSL keys that we can work out again."""
    found = {}
    for call in (call for call in calls if "digest" in call):
        with suppress(ValueError, OSError):
            files = [Path(file).relative_to(site).as_posix() for file in call["files"]]
            if cute_digest(files, site) == call["digest"]:
                found[call["digest"]] = files
    return found


def require_no_secret(files: Mapping[str, bytes], variables: Mapping[str, str]) -> None:
    """Refuse files that hold one of the launch's secrets, or any token for a model hub."""
    secrets = {
        f"the value of {name}": re.compile(re.escape(encode(value)))
        for name, value in variables.items()
        if len(value) >= _SHORTEST_SECRET and is_secret_setting(name, value)
    }
    for what, pattern in (secrets | {"a hub's token": re.compile(_HUB_TOKEN)}).items():
        if path := next((path for path, data in files.items() if pattern.search(data)), None):
            raise InputError(
                f"the engine wrote {what} into {path}, so nothing is recorded. Download the model "
                "first, and warm the recipe without that secret."
            )


def pack(
    files: Mapping[str, bytes],
    index: Mapping[str, object],
    caches: Mapping[str, Cache],
    variables: Mapping[str, Mapping[str, str]],
) -> bytes:
    """Return a kernel cache. `variables` are those to set when a part is used."""
    parts = {
        part: {
            "key": caches["engine" if part == LAUNCH else part].key,
            "variables": dict(variables.get(part, {})),
        }
        for part in sorted({LAUNCH, *(name.partition("/")[0] for name in files)})
    }
    hashes = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    identity = hashlib.sha256(repr(hashes).encode()).hexdigest()
    whole = {"format": FORMAT, "id": identity, **index, "parts": parts}
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in {INDEX: json.dumps(whole).encode(), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
