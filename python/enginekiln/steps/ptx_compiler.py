"""The step that compiles PTX ahead of time, as the driver would when a kernel first runs.

A step's code is part of its cache key. So this file imports next to nothing, and no other edit to
enginekiln repeats a compile.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from enginekiln.base.errors import InputError


def compile_ptx(*, ptx: Path, tools: Path, out: Path) -> None:
    """Compile a fatbin with PTX into one of the same name with a cubin.

    The name is the PTX's hash, a dot, and the architecture. `tools` holds NVIDIA's programs.
    """
    arch = ptx.suffix.removeprefix(".")
    with tempfile.TemporaryDirectory() as scratch:

        def run(program: str, *words: str) -> bytes:
            command = [str(tools.absolute() / "nvidia/cu13/bin" / program), *words]
            done = subprocess.run(command, cwd=scratch, env={}, capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip()[:600]
                raise InputError(
                    f"{program} fails on upstream's PTX for {arch}: {said}\n"
                    "Build without compiling PTX, which leaves it to the driver."
                )
            return done.stdout

        Path(scratch, "in.fatbin").write_bytes(ptx.read_bytes())
        listing = run("cuobjdump", "--dump-ptx", "in.fatbin")
        start = listing.index(b"\n.version ")
        Path(scratch, "in.ptx").write_bytes(listing[start:])
        # Upstream's build stores these options for the driver's compiler.
        options = b" ".join(re.findall(rb"ptxasOptions = (.*)", listing[:start])).decode().split()
        (variant,) = re.findall(rb"\n\.target sm_\d+([af]?)", listing)
        number = arch.removeprefix("sm") + variant.decode()
        run("ptxas", f"-arch=sm_{number}", *options, "in.ptx", "-o", "out.cubin")
        # The cubin will overwrite the PTX in its library, and is left out if it is larger.
        packing = ("-64", "--compress-all", "--compress-mode=size", "--create=out.fatbin")
        run("fatbinary", *packing, f"--image3=kind=elf,sm={number},file=out.cubin")
        (out / ptx.name).write_bytes(Path(scratch, "out.fatbin").read_bytes())
