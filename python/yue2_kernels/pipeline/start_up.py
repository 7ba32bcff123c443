"""Shortens the time from the start of a process to its first song."""

import gc
import hashlib
import importlib
import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path


def _sha256(path: Path) -> str:
    """Hash a file in one call, during which other threads have the interpreter."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return hashlib.sha256(data).hexdigest()


@contextmanager
def quick_start(package: str = "yue2") -> Iterator[None]:
    """Let a pipeline that is made in this block verify its weights while transformers is imported.

    Each takes several seconds, and YuE2 does one after the other. `package` is YuE2's import name.
    """
    storage = importlib.import_module(f"{package}.storage")
    stock, collecting, started = storage.sha256_file, gc.isenabled(), dict[Path, Future[str]]()

    def sha256_file(path: Path) -> str:
        for shard in path.parent.glob("*.safetensors") if path.suffix == ".safetensors" else ():
            if shard not in started and shard.stat().st_size:
                started[shard] = threads.submit(_sha256, shard)
        if path not in started:
            return stock(path)
        importlib.import_module(f"{package}.modeling_yue2")
        return started[path].result()

    # The pipeline's module keeps the function that it finds at import, so it comes first.
    importlib.import_module(f"{package}.pipeline")
    with ThreadPoolExecutor() as threads:
        vars(storage)["sha256_file"] = lambda path: sha256_file(Path(path))
        gc.disable()  # The imports make many objects, and almost no garbage.
        try:
            yield
        finally:
            if collecting:
                gc.enable()
            vars(storage)["sha256_file"] = stock
