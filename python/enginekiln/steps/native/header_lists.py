"""The step that asks the compiler which headers each source of a release reads.

Following `#include` lines through the engine's tree misses those that pass through another
project's headers. The result depends on no patch, so it is made once for a release.
"""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginekiln.steps.compiler import BuildDirectory, unpacked_job
from enginekiln.steps.native.trial_compile import try_compile

READERS = "readers.json"
_WORD = re.compile(r"(?:\\ |[^\s\\])+")


def list_readers(*, job: Path, headers: Sequence[Path], cuda: Path, gcc: Path, out: Path) -> None:
    """Write, for each file that the job's commands read, the indexes of those commands."""
    with (
        unpacked_job(job, headers, cuda, gcc) as (directory, work),
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
    ):
        lists = [pool.submit(_read_by, directory, at, *own) for at, own in enumerate(work.commands)]
        readers = defaultdict(list)
        for index, files in enumerate(lists):
            for file in files.result():
                readers[file].append(index)
    (out / READERS).write_text(json.dumps(readers, separators=(",", ":")))


def _read_by(directory: BuildDirectory, index: int, source: str, flags: list[str]) -> list[str]:
    """Preprocess a source, and read the Makefile rule that the compiler writes for it."""
    # This halves nvcc's time, as it would otherwise expand every macro.
    quickly = ["-Xcompiler=-fdirectives-only"] * source.endswith(".cu")
    if not try_compile(directory, source, [*flags, *quickly, "-M"], f"{index}.d"):
        return []  # It needs a header that we lack, so its `#include` lines are all we know.
    rule = os.fsdecode((directory.folder / f"{index}.d").read_bytes()).partition(":")[2]
    return sorted({posixpath.normpath(word.replace("\\ ", " ")) for word in _WORD.findall(rule)})
