"""The steps that run a compiler: for a job of sources, or for upstream's PTX."""

from collections.abc import Sequence
from dataclasses import replace

from enginekiln.base.folders import cache_folder
from enginekiln.gpu.arch import Archs, format_archs
from enginekiln.lanes.target import Target
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.step import Cache, Output, Step, Tool
from enginekiln.steps import cubins

# What took long to compile outlasts an upgrade of enginekiln, and the usual pruning of the cache.
COMPILED = Cache(lambda key: cache_folder() / "prebuilt" / key)


def gcc_for(target: Target) -> Tool:
    """Return the pinned GCC for the target's CPU."""
    assert target.toolchain
    return Tool(target.toolchain.lock)


def compile_job(
    job: Output, shared: Sequence[Output], target: Target, what: str, memory_gb: int
) -> Output:
    """Compile a job that an earlier step wrote. `shared` are archives of headers."""
    name = job.file.removesuffix(".zip")
    return Step(
        f"{job.step.name}.{name}",
        "compiler.compile_job",
        {"job": job, "headers": list(shared), "cuda": Tool("cuda"), "gcc": gcc_for(target)},
        f"Compiling {what} for {format_archs(target.archs)}",
        [f"{name}.bin"],
        COMPILED,
        code=["steps/compiler.py"],
        memory_gb=memory_gb,
    ).output


def compile_ptx(package: Package, archs: Archs, only: Sequence[str] | None) -> list[Output]:
    """Compile each piece of the release's PTX that the architectures would need, or `only` some."""
    extracted = Step(
        step_name(package.name, (), "ptx"),
        "cubins.extract_ptx",
        {"wheel": package.upstream, "target": Target(package.spec.target.cpu)},
        f"Looking for PTX in {package.spec.release}",
        [cubins.INDEX],
        package.cache,
        memory_gb=2,
    )
    names = package.runner.path(extracted.output).read_text().split()
    extracted = replace(extracted, outputs=[cubins.INDEX, *names])
    return [
        Step(
            f"{extracted.name}.{name}",
            "ptx_compiler.compile_ptx",
            {"ptx": Output(extracted, name), "tools": Tool("ptx")},
            f"Compiling PTX for {arch}",
            [name],
            COMPILED,
            code=["steps/ptx_compiler.py"],
            memory_gb=2,
            arch=str(arch),
        ).output
        for arch in archs
        for name in names
        if name.endswith(f".{arch}") and (only is None or name in only)
    ]
