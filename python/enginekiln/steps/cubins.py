"""The PTX that a wheel would leave to the driver: listed for Bazel, or compiled here."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.derived import sha256_of
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder, required_lock
from enginekiln.engines import engine_of
from enginekiln.fetch.toolchains import installed
from enginekiln.gpu.arch import Arch, Archs, format_archs
from enginekiln.gpu.elf import is_library
from enginekiln.gpu.nvidia import ptx
from enginekiln.steps import ptx_compiler
from enginekiln.steps.local_compiles import Task, kept_for, run_all
from enginekiln.wheels.wheel import Wheel


def _needed(wheel: Wheel, archs: Archs) -> Iterator[tuple[Arch, bytes]]:
    for name in filter(is_library, wheel.names if engine_of(wheel).is_pruned else ()):
        yield from ptx.needed(wheel.read(name), archs, f"{name} in {wheel.path.name}")


def write_ptx(wheel: Wheel, archs: Archs, folder: Path) -> dict[Path, list[Arch]]:
    """Each file, and the architectures that need it compiled."""
    files: dict[Path, list[Arch]] = {}
    for arch, code in _needed(wheel, archs):
        if (path := folder / f"{ptx.cubin_name(code, arch).partition('.')[0]}.fatbin") not in files:
            atomic.write_bytes(path, code)
        files[path] = sorted({*files.get(path, ()), arch})
    return files


def compile_cubins(wheel: Wheel, archs: Archs) -> dict[str, bytes]:
    shared = list(map(sha256_of, (required_lock("ptx"), Path(ptx_compiler.__file__))))

    def cubin(source: Path, arch: Arch) -> Path:
        def make(out: Path) -> None:
            try:
                ptx_compiler.compile_ptx(source, str(arch), tools, out)
            except ptx_compiler.CompileError as error:
                raise InputError(str(error)) from None

        return kept_for([*shared, source.stem, str(arch)], ".cubin", "", make)

    with atomic.scratch_beside(cache_folder() / "prebuilt/ptx") as folder:
        tasks = {
            f"{source.stem}.{arch}": Task(partial(cubin, source, arch), memory_gb=2)
            for source, wanted in write_ptx(wheel, archs, folder).items()
            for arch in wanted
        }
        if not tasks:
            return {}
        tools = installed("ptx") / "nvidia/cu13/bin"
        made = run_all(list(tasks.values()), f"Compiling PTX for {format_archs(archs)}")
    return {name: path.read_bytes() for name, path in zip(tasks, made, strict=True)}
