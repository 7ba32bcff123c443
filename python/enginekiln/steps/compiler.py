"""Compiles a recipe, to the same bytes wherever it runs.

It imports nothing from enginekiln, so that no other edit to enginekiln repeats a compile.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# It has `units`, and the `libraries` to link them with or, for one object file, null. For errors,
# `name` says what is compiled and `advice` what to do.
PLAN = "plan.json"
# The libraries that a module may link, which the driver or torch's packages bring.
SONAMES = {
    "cuda": "libcuda.so.1",
    "cudart": "libcudart.so.13",
    "cublas": "libcublas.so.13",
    "cublasLt": "libcublasLt.so.13",
    "nvrtc": "libnvrtc.so.13",
}
PARALLEL_COMPILES = 4
_SHOWN_LINES = 40


class CompileError(Exception):
    pass


class Workshop(NamedTuple):
    """A scratch folder in which every tool and file has the same relative path on any machine."""

    folder: Path
    triple: str
    failure: str  # With {} for the tool's own lines.

    @property
    def gcc(self) -> list[str]:
        relative = ["-no-canonical-prefixes", "-fno-canonical-system-headers"]
        return [f"gcc/bin/{self.triple}-gcc", f"--sysroot=gcc/{self.triple}/sysroot", *relative]

    def run(self, command: list[str]) -> None:
        variables = {"PATH": "/nonexistent", "TMPDIR": str(self.folder), "SOURCE_DATE_EPOCH": "0"}
        done = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, check=False
        )
        if done.returncode:
            lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
            first = next((at for at, line in enumerate(lines) if "error" in line), 0)
            shown = lines[first : first + _SHOWN_LINES] or [f"exit code {done.returncode}"]
            before, _, after = self.failure.rpartition("{}")
            raise CompileError(before + "".join(f"\n  {line}" for line in shown) + f"\n{after}")

    def compile(self, source: str, flags: list[str], out: str) -> None:
        rest = ["-I.", "-isystem", "site/nvidia/cu13/include", "-c", source, "-o", out]
        if not source.endswith(".cu"):
            return self.run([*self.gcc, *flags, "-isystem", "cuda/include/cccl", *rest])
        # nvcc puts the source's absolute path, and its own process id, into symbol names.
        path = f"--orig_src_path_name={source}"
        stable = ["-objtemp", f"--frandom-seed={source}", "-Xcudafe", path, "-Xcicc", path]
        host = ["-ccbin", self.gcc[0], *(f"-Xcompiler={flag}" for flag in self.gcc[1:])]
        return self.run(["cuda/bin/nvcc", *host, *stable, *flags, *rest])

    def link(self, words: Iterable[str], needed: Iterable[str]) -> bytes:
        """`words` are the objects, and more options."""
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
def workshop(gcc: Path, failure: str) -> Iterator[Workshop]:
    """The folder `gcc` holds the compiler for one CPU."""
    (triple,) = (sysroot.parent.name for sysroot in gcc.glob("*/sysroot"))
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "gcc").symlink_to(gcc.absolute())
        yield Workshop(Path(scratch), triple, failure)


def compile_recipe(recipe: Path, cuda: Path, gcc: Path, out: Path, *headers: Path) -> None:
    """An empty `out` stands for a module that the release does not have."""
    with zipfile.ZipFile(recipe) as sources:
        plan = json.loads(sources.read(PLAN))
    if not plan["units"]:
        out.write_bytes(b"")
        return
    with workshop(gcc, f"{plan['name']} does not compile:{{}}{plan['advice']}") as shop:
        for path in (*headers, recipe):
            with zipfile.ZipFile(path) as archive:
                archive.extractall(shop.folder)
        (shop.folder / "cuda").symlink_to(cuda.absolute())
        objects = [f"{index}.o" for index in range(len(plan["units"]))]
        with ThreadPoolExecutor(min(PARALLEL_COMPILES, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(shop.compile, *zip(*plan["units"], strict=True), objects))
        if plan["libraries"] is None:
            out.write_bytes((shop.folder / objects[0]).read_bytes())
        else:
            needed = [SONAMES[name] for name in plan["libraries"]]
            out.write_bytes(shop.link(["-Wl,--strip-all", *objects], needed))


if __name__ == "__main__":
    try:
        compile_recipe(*map(Path, sys.argv[1:]))
    except CompileError as error:
        sys.exit(f"error: {error}")
