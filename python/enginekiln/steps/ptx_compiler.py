"""Compiles one container's PTX as the driver would, into a container with the cubin.

It imports nothing from enginekiln, so that no other edit to enginekiln repeats a compile.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path


class CompileError(Exception):
    pass


def compile_ptx(container: Path, arch: str, tools: Path, out: Path) -> None:
    """`arch` is such as sm90, and `tools` holds NVIDIA's programs."""
    with tempfile.TemporaryDirectory() as scratch:

        def run(program: str, *words: str) -> bytes:
            command = [str(tools.absolute() / program), *words]
            done = subprocess.run(command, cwd=scratch, env={}, capture_output=True, check=False)
            if done.returncode:
                said = done.stderr.decode(errors="replace").strip()[:600]
                raise CompileError(
                    f"{program} fails on upstream's PTX for {arch}: {said}\n"
                    "Build without compiling PTX, which leaves it to the driver."
                )
            return done.stdout

        Path(scratch, "in.fatbin").write_bytes(container.read_bytes())
        listing = run("cuobjdump", "--dump-ptx", "in.fatbin")
        start = listing.index(b"\n.version ")
        Path(scratch, "in.ptx").write_bytes(listing[start:])
        # Upstream's build leaves these for the driver.
        options = b" ".join(re.findall(rb"ptxasOptions = (.*)", listing[:start])).decode().split()
        (variant,) = re.findall(rb"\n\.target sm_\d+([af]?)", listing)
        number = arch.removeprefix("sm") + variant.decode()
        run("ptxas", f"-arch=sm_{number}", *options, "in.ptx", "-o", "out.cubin")
        # Only so compressed does a cubin fit where the PTX was.
        packing = ("-64", "--compress-all", "--compress-mode=size", "--create=out.fatbin")
        run("fatbinary", *packing, f"--image3=kind=elf,sm={number},file=out.cubin")
        out.write_bytes(Path(scratch, "out.fatbin").read_bytes())


if __name__ == "__main__":
    try:
        compile_ptx(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
    except CompileError as error:
        sys.exit(f"error: {error}")
