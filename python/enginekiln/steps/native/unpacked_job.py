"""Runs the compiler to learn about a source, where a source that does not compile is an answer."""

import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.steps.compiler import JOB, BuildDirectory, Job, build_directory

# GCC's `file:1:2: error:`, nvcc's `file(1): error:`, and `ptxas error   :`.
_DIAGNOSIS = re.compile(r"(:\d+|\(\d+\)): (fatal |catastrophic )?error\b|ptxas .*\berror +:")
# The compilers report some faults of the machine at a line of the source, too.
_MACHINE_FAULT = re.compile(
    r"No space left|quota exceeded|File too large|Input/output error|Too many open files"
    r"|out of memory|allocate memory|allocation failure|internal compiler error|signal \d|Killed",
    re.I,
)


@contextmanager
def unpacked_job(
    job: Path, headers: Sequence[Path], cuda: Path, gcc: Path
) -> Iterator[tuple[BuildDirectory, Job]]:
    """Yield a directory that holds the job's sources, the headers and the compilers."""
    advice = "Check the free disk space and memory, and build again."
    with build_directory(gcc, "The compiler stopped:", advice) as directory:
        for path in (*headers, job):
            with zipfile.ZipFile(path) as archive:
                archive.extractall(directory.folder)
        (directory.folder / "cuda").symlink_to(cuda.absolute() / "nvidia/cu13")
        yield directory, Job(**json.loads((directory.folder / JOB).read_bytes()))


def try_compile(directory: BuildDirectory, source: str, flags: list[str], out: str) -> bool:
    """Compile a source, and return False if the compiler finds an error in it.

    Any other failure, such as a full disk, is raised, so that no cache keeps it as an answer.
    """
    try:
        directory.compile(source, flags, out)
    except InputError as error:
        if _MACHINE_FAULT.search(str(error)) or not _DIAGNOSIS.search(str(error)):
            raise
        return False
    return True
