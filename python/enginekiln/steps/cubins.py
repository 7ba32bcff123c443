"""The step that extracts the GPU code which a wheel would leave for the driver to compile."""

from pathlib import Path

from enginekiln.engines import engine_of
from enginekiln.gpu.arch import backend_of
from enginekiln.gpu.elf import is_library
from enginekiln.lanes.target import Target
from enginekiln.wheels.wheel import Wheel

INDEX = "index.txt"


def extract_ptx(*, wheel: Path, target: Target, out: Path) -> None:
    """Write each piece of PTX as `HASH.ARCH`, and list these names in an index."""
    backend = backend_of(target.archs)
    with Wheel(wheel) as opened:
        for name in filter(is_library, opened.names if engine_of(opened).is_pruned else ()):
            source = f"{name} in {wheel.name}"
            for arch, code in backend.left_to_driver(opened.read(name), target.archs, source):
                (out / backend.compiled_name(code, arch)).write_bytes(code)
    (out / INDEX).write_text("\n".join(sorted(path.name for path in out.iterdir())))
