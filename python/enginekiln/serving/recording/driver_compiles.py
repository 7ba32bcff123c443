"""Finds out which of the installed packages' PTX the driver compiled during a launch.

The driver's cache has no documented format, but each entry holds machine code with its kernels'
names. A piece of PTX was compiled if one entry has the names of all of its kernels.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginekiln.base import processes
from enginekiln.base.reporting import note
from enginekiln.gpu.arch import Archs, backend_of
from enginekiln.gpu.elf import is_library
from enginekiln.serving.site_files import read_record
from enginekiln.wheels import manifest

_KERNEL_IN_CUBIN = re.compile(rb"\.text\.([\w$]+)\0")
_KERNEL_IN_PTX = re.compile(rb"\.entry ([\w$]+)")


def _pieces(site: Path, archs: Archs) -> Iterator[tuple[str, bytes]]:
    """Yield each piece of PTX that a build could compile, named `PACKAGE/HASH.ARCH`."""
    backend = backend_of(archs)
    for path in sorted(site.glob(f"*.dist-info/{manifest.FILE}")):
        built = manifest.Manifest.parse(path.read_bytes(), str(path))
        for name in filter(is_library, read_record(site, path.parent.name)):
            for arch, code in backend.left_to_driver((site / name).read_bytes(), archs, name):
                yield f"{built.name}/{backend.compiled_name(code, arch)}", code


def _kernels_of(code: bytes, tools: Path) -> set[bytes]:
    with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
        Path(file.name).write_bytes(code)
        listing = processes.run([tools / "nvidia/cu13/bin/cuobjdump", "--dump-ptx", file.name])
    listing.check_returncode()
    return set(_KERNEL_IN_PTX.findall(listing.stdout))


def identify(
    driver_cache: Path, site: Path, archs: Archs, ptx_tools: Callable[[], Path]
) -> tuple[str, ...]:
    """Name the pieces of PTX whose machine code is in the driver's cache."""
    entries = filter(Path.is_file, driver_cache.rglob("*"))
    compiled = [set(_KERNEL_IN_CUBIN.findall(path.read_bytes())) for path in entries]
    if not (compiled := list(filter(None, compiled))):
        return ()
    pieces, tools = dict(_pieces(site, archs)), ptx_tools()
    with ThreadPoolExecutor() as pool:
        listed = pool.map(lambda code: _kernels_of(code, tools), pieces.values())
        kernels = {name: own for name, own in zip(pieces, listed, strict=True) if own}
    found = {name: own for name, own in kernels.items() if any(own <= each for each in compiled)}
    if others := sum(not any(own <= each for own in found.values()) for each in compiled):
        note(f"the driver compiled {others} pieces of code that are in no pruned package")
    return tuple(sorted(found))
