"""The step that compiles a batch of sources, when a join has given way to a whole compile."""

import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from enginekiln.steps.compiler import compile_job


def compile_batch(*, job: Path, headers: Sequence[Path], cuda: Path, gcc: Path, out: Path) -> None:
    """Compile an archive of jobs into an archive of objects, or an empty file into another."""
    result = out / f"{job.stem}.bin"
    if not job.stat().st_size:
        result.touch()
        return
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(job) as jobs,
        zipfile.ZipFile(result, "w") as objects,
    ):
        for name in jobs.namelist():
            one = Path(jobs.extract(name, scratch))
            compile_job(job=one, headers=headers, cuda=cuda, gcc=gcc, out=Path(scratch))
            compiled = one.with_suffix(".bin")
            objects.writestr(zipfile.ZipInfo(compiled.name), compiled.read_bytes())
