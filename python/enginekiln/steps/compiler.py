"""The step that runs nvcc and GCC, and gives the same bytes on every machine.

Its input is a job: a zip file with sources and their commands. Compiles take minutes, so this
file imports next to nothing, and no other edit to enginekiln repeats them.
"""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError

# The member of a job's archive that holds its `Job`.
JOB = "job.json"
# The libraries that a module may link, which the driver or torch's packages bring.
SONAMES = {
    "cuda": "libcuda.so.1",
    "cudart": "libcudart.so.13",
    "cublas": "libcublas.so.13",
    "cublasLt": "libcublasLt.so.13",
    "nvrtc": "libnvrtc.so.13",
}
_SHOWN_LINES = 40
MACHINE_ADVICE = "Check the free disk space and memory, and build again."
# The compilers report some faults of the machine at a line of the source, too.
MACHINE_FAULT = re.compile(
    r"No space left|quota exceeded|File too large|Input/output error|Too many open files"
    r"|out of memory|allocate memory|allocation failure|internal compiler error|signal \d|Killed",
    re.I,
)


class Job(NamedTuple):
    """What to compile. Its archive holds the sources too."""

    name: str  # For errors: what is compiled.
    advice: str  # For errors: what to do.
    commands: list[tuple[str, list[str]]]  # Each source, with its flags.

    def render(self) -> bytes:
        """Return the contents of the file `JOB`."""
        return json.dumps(self._asdict()).encode()


def job_name(text: str) -> str:
    """Name a job's files after a module or a source, whose name may be unsafe in a path."""
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:6]
    return re.sub(r"\W", "", text.rpartition("/")[2], flags=re.A)[:40] + "." + digest


class BuildDirectory(NamedTuple):
    """A scratch folder in which every tool and file has the same relative path on any machine."""

    folder: Path
    triple: str
    failure: str  # An error starts with this, shows the tool's own lines, and ends with `advice`.
    advice: str

    @property
    def gcc(self) -> list[str]:
        """The start of every GCC command, which keeps absolute paths out of the output."""
        relative = ["-no-canonical-prefixes", "-fno-canonical-system-headers"]
        return [f"gcc/bin/{self.triple}-gcc", f"--sysroot=gcc/{self.triple}/sysroot", *relative]

    def run(self, command: list[str]) -> None:
        """Run a tool in the folder, and report its first error if it fails."""
        variables = {"PATH": "/nonexistent", "TMPDIR": str(self.folder), "SOURCE_DATE_EPOCH": "0"}
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, check=False
        )
        if done.returncode:
            lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
            first = next((at for at, line in enumerate(lines) if "error" in line), 0)
            shown = lines[first : first + _SHOWN_LINES] or [f"exit code {done.returncode}"]
            is_machine = done.returncode < 0 or any(map(MACHINE_FAULT.search, shown))
            advice = MACHINE_ADVICE if is_machine else self.advice
            raise InputError("\n  ".join([self.failure, *shown]) + f"\n{advice}")

    def compile(self, source: str, flags: list[str], out: str) -> None:
        """Compile one source into an object file, with nvcc if it is CUDA."""
        rest = ["-I.", "-isystem", "site/nvidia/cu13/include", "-c", source, "-o", out]
        if not source.endswith(".cu"):
            return self.run([*self.gcc, *flags, "-isystem", "cuda/include/cccl", *rest])
        # nvcc puts the source's absolute path, and its own process id, into symbol names.
        path = f"--orig_src_path_name={source}"
        stable = ["-objtemp", f"--frandom-seed={source}", "-Xcudafe", path, "-Xcicc", path]
        host = ["-ccbin", self.gcc[0], *(f"-Xcompiler={flag}" for flag in self.gcc[1:])]
        return self.run(["cuda/bin/nvcc", *host, *stable, *flags, *rest])

    def link(self, words: Iterable[str], needed: Iterable[str]) -> bytes:
        """Link a shared library from `words`, objects and options, that loads the `needed` ones."""
        link = [*self.gcc, "-shared", "-Wl,--gc-sections,-z,relro"]
        # Empty libraries only name what the result loads.
        stubs = {f"stub{index}.so": soname for index, soname in enumerate(needed)}
        for stub, soname in stubs.items():
            self.run([*link, "-nostdlib", "-xc", os.devnull, f"-Wl,-soname,{soname}", "-o", stub])
        # As in manylinux: symbols come from the oldest supported libstdc++, and what it lacks
        # is linked in statically.
        standard = ["gcc/lib/libstdc++.so.6", "-l:libstdc++.a", "-Wl,--exclude-libs,libstdc++.a"]
        link += [*words, "-Wl,--no-as-needed", *stubs, "-Wl,--as-needed", *standard]
        self.run([*link, "-lm", "-pthread", "-ldl", "-o", "module.so"])
        return (self.folder / "module.so").read_bytes()


@contextmanager
def build_directory(gcc: Path, failure: str, advice: str) -> Iterator[BuildDirectory]:
    """Create a scratch build directory. The folder `gcc` holds the compiler for one CPU."""
    (triple,) = (sysroot.parent.name for sysroot in gcc.glob("*/sysroot"))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "gcc").symlink_to(gcc.absolute())
        yield BuildDirectory(Path(scratch), triple, failure, advice)


def _read_job(path: Path) -> Job:
    with zipfile.ZipFile(path) as archive:
        return Job(**json.loads(archive.read(JOB)))


@contextmanager
def unpacked_job(
    job: Path, headers: Sequence[Path], cuda: Path, gcc: Path
) -> Iterator[tuple[BuildDirectory, Job]]:
    """Yield a directory that holds the job's sources, the headers and the compilers."""
    work = _read_job(job)
    with build_directory(gcc, f"{work.name} does not compile:", work.advice) as directory:
        for path in (*headers, job):
            with zipfile.ZipFile(path) as archive:
                archive.extractall(directory.folder)
        (directory.folder / "cuda").symlink_to(cuda.absolute() / "nvidia/cu13")
        yield directory, work


def compile_job(*, job: Path, headers: Sequence[Path], cuda: Path, gcc: Path, out: Path) -> None:
    """Compile the one source of `NAME.zip` into the object `NAME.bin`, which is empty if none."""
    result = out / f"{job.stem}.bin"
    if not _read_job(job).commands:
        result.touch()
        return
    with unpacked_job(job, headers, cuda, gcc) as (directory, work):
        ((source, flags),) = work.commands
        directory.compile(source, flags, "0.o")
        result.write_bytes((directory.folder / "0.o").read_bytes())
