"""Sets up a build directory for a job whose result is neither an object file nor a library."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from enginekiln.steps.compiler import JOB, BuildDirectory, Job, build_directory


@contextmanager
def unpacked_job(
    job: Path, headers: Sequence[Path], cuda: Path, gcc: Path
) -> Iterator[tuple[BuildDirectory, Job]]:
    """Yield a directory that holds the job's sources, the headers and the compilers."""
    with build_directory(gcc, "A source does not compile:", "") as directory:
        for path in (*headers, job):
            with zipfile.ZipFile(path) as archive:
                archive.extractall(directory.folder)
        (directory.folder / "cuda").symlink_to(cuda.absolute() / "nvidia/cu13")
        yield directory, Job(**json.loads((directory.folder / JOB).read_bytes()))
