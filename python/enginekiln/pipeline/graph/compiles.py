"""The steps that run a compiler: for an extension's sources, a JIT module, or upstream's PTX."""

from collections.abc import Sequence
from dataclasses import replace

from enginekiln.base.folders import cache_folder, lock_path
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.fetch.pin import read_lock
from enginekiln.gpu.arch import Archs, format_archs
from enginekiln.lanes.target import Target
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.locking import lock_of
from enginekiln.pipeline.step import Argument, Cache, Data, Output, Step, Tool
from enginekiln.steps import cubins
from enginekiln.steps.native import headers
from enginekiln.steps.overlay import OVERLAY

# What took long to compile outlasts an upgrade of enginekiln, and the usual pruning of the cache.
COMPILED = Cache(lambda key: cache_folder() / "prebuilt" / key)


def _gcc(target: Target) -> Tool:
    assert target.toolchain
    return Tool(target.toolchain.lock)


def compile_job(
    job: Output, shared: Sequence[Output], target: Target, what: str, memory_gb: int, cores: int = 1
) -> Output:
    """Compile a job that an earlier step wrote. `shared` are archives of headers."""
    name = job.file.removesuffix(".zip")
    return Step(
        f"{job.step.name}.{name}",
        "compiler.compile_job",
        {"job": job, "headers": list(shared), "cuda": Tool("cuda"), "gcc": _gcc(target)},
        f"Compiling {what} for {format_archs(target.archs)}",
        [f"{name}.bin"],
        COMPILED,
        code=["steps/compiler.py"],
        memory_gb=memory_gb,
        cores=cores,
    ).output


def compile_extensions(
    package: Package, archs: Archs, applied: Step, pruned: Output
) -> list[Output]:
    """Compile and link the extensions that the step `applied` wrote jobs for."""
    target, extensions, overlays = package.spec.target.on(*archs), package.jobs(archs), []
    needed = {name for each in extensions for job in each.compiles for name in job.headers}
    archives = {name: _pack_headers(package, name) for name in needed}
    for link, compiles in extensions:
        name = link.rebuilt.extension
        objects = []
        for job in compiles:
            archive, shared = Output(applied, f"{job.name}.zip"), [archives[h] for h in job.headers]
            objects.append(compile_job(archive, shared, target, job.source, job.memory_gb))
        step = Step(
            step_name(package.name, archs, f"link.{name}"),
            "native.linking.link_extension",
            {
                "link": Output(applied, f"{name}.json"),
                "objects": objects,
                "pruned": pruned,
                "target": target,
                "gcc": _gcc(target),
            },
            f"Linking {name}",
            [OVERLAY],
            memory_gb=2,
        )
        overlays.append(step.output)
    return overlays


def _pack_headers(package: Package, name: str) -> Output:
    """Pack a set of headers. torch's are those of the lane, with upstream's fixes applied."""
    step = Step(
        step_name(package.name, (), f"headers.{name}"),
        "native.headers.pack_python",
        {"python": Tool("python")},
        f"Packing the headers of {name}",
        [headers.ARCHIVE],
        package.cache,
    )
    if name == headers.PYTHON:
        return step.output
    wanted, plan = headers.SETS[name], package.native_plan
    pins = [pin for lock in wanted.locks for pin in read_lock(lock_path(lock, DEFAULT_CPU))]
    pins = pins or list(lock_of(package.spec, package.patches).runtime)
    files = plan.native.patched.files if plan and plan.native and name == headers.TORCH else {}
    fixes = [data for path, data in files.items() if path.startswith(headers.TORCH_FIXES)]
    arguments: dict[str, Argument] = {
        "name": name,
        "wheels": [pin for pin in pins if pin.name in wanted.packages],
        "fixes": [Data(f"{index}.patch", data) for index, data in enumerate(fixes)],
    }
    return replace(step, function="native.headers.pack", arguments=arguments).output


def compile_ptx(package: Package, archs: Archs) -> list[Output]:
    """Compile each piece of the release's PTX that one of the architectures would need."""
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
        if name.endswith(f".{arch}")
    ]
