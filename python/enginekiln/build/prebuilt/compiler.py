"""Compiles one module from its recipe, to the same bytes wherever it runs.

It imports nothing from enginekiln, so that no other edit to enginekiln repeats a compile.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def _host_compiler(gcc: Path) -> list[str]:
    """The folder holds the compiler for one CPU."""
    (triple,) = (sysroot.parent.name for sysroot in gcc.glob("*/sysroot"))
    relative = ["-no-canonical-prefixes", "-fno-canonical-system-headers"]
    return [f"gcc/bin/{triple}-gcc", f"--sysroot=gcc/{triple}/sysroot", *relative]


def _compile_command(gcc: list[str], source: str, flags: list[str], out: str) -> list[str]:
    rest = ["-I.", "-isystem", "site/nvidia/cu13/include", "-c", source, "-o", out]
    if not source.endswith(".cu"):
        return [*gcc, *flags, "-isystem", "cuda/include/cccl", *rest]
    # nvcc puts the source's absolute path, and its own process id, into symbol names.
    path = f"--orig_src_path_name={source}"
    stable = ["-objtemp", f"--frandom-seed={source}", "-Xcudafe", path, "-Xcicc", path]
    host = ["-ccbin", gcc[0], *(f"-Xcompiler={flag}" for flag in gcc[1:])]
    return ["cuda/bin/nvcc", *host, *stable, *flags, *rest]


def compile_module(recipe: Path, headers: Path, cuda: Path, gcc: Path, out: Path) -> None:
    """An empty `out` stands for a module that the release does not have."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(recipe) as sources:
        plan = json.loads(sources.read(PLAN))
        if not plan["units"]:
            out.write_bytes(b"")
            return
        with zipfile.ZipFile(headers) as shared:
            shared.extractall(scratch)
        sources.extractall(scratch)
        Path(scratch, "cuda").symlink_to(cuda.absolute())
        Path(scratch, "gcc").symlink_to(gcc.absolute())

        def run(command: list[str]) -> None:
            variables = {"PATH": "/nonexistent", "TMPDIR": scratch, "SOURCE_DATE_EPOCH": "0"}
            done = subprocess.run(
                command, cwd=scratch, env=variables, capture_output=True, check=False
            )
            if done.returncode:
                lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
                first = next((at for at, line in enumerate(lines) if "error" in line), 0)
                said = "\n  ".join(lines[first : first + _SHOWN_LINES])
                raise CompileError(
                    f"the module {plan['name']} does not compile:\n  {said}\n"
                    "Mend the patch that changes these files, or take the module off the lane."
                )

        host = _host_compiler(gcc)
        units = {f"{index}.o": unit for index, unit in enumerate(plan["units"])}
        commands = [
            _compile_command(host, source, flags, name) for name, (source, flags) in units.items()
        ]
        with ThreadPoolExecutor(min(PARALLEL_COMPILES, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(run, commands))
        link = [*host, "-shared", "-Wl,--strip-all,--gc-sections,-z,relro"]
        # Empty libraries only name what the module loads.
        needed = [SONAMES[name] for name in plan["libraries"]]
        for soname in needed:
            run([*link, "-nostdlib", "-xc", os.devnull, f"-Wl,-soname,{soname}", "-o", soname])
        # As in manylinux: symbols come from the oldest supported libstdc++, and what it lacks
        # is linked in statically.
        standard = ["gcc/lib/libstdc++.so.6", "-l:libstdc++.a", "-Wl,--exclude-libs,libstdc++.a"]
        link += [*units, "-Wl,--no-as-needed", *needed, "-Wl,--as-needed", *standard]
        run([*link, "-lm", "-pthread", "-ldl", "-o", "module.so"])
        out.write_bytes(Path(scratch, "module.so").read_bytes())


if __name__ == "__main__":
    try:
        compile_module(*map(Path, sys.argv[1:]))
    except CompileError as error:
        sys.exit(f"error: {error}")
