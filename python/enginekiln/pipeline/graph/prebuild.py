"""The prebuild steps that an engine lists: its JIT modules, and its warm cache."""

import hashlib
from typing import NamedTuple

from enginekiln.base import host
from enginekiln.base.errors import InputError
from enginekiln.base.folders import required_lock
from enginekiln.engines import ENGINES, engine_named, jit_of
from enginekiln.engines.engine import JitModules, WarmCache
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.gpu.arch import ARCHITECTURES, Archs
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.pipeline.graph.compiles import COMPILED, compile_job
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Argument, Output, Step, Tool
from enginekiln.steps.compiler import PARALLEL_COMPILES, job_name
from enginekiln.steps.overlay import OVERLAY
from enginekiln.steps.prebuilt import describing, warm_cache

# The package whose modules a lane can list.
_LISTED = next(name for name, each in ENGINES.items() if each.jit and each.jit.tools_for_listed)


class Modules(NamedTuple):
    """The modules to prebuild for one package."""

    names: list[str]
    required: list[str]  # Those that the lane lists. A release may lack any of the others.


def _prebuild_steps(lane: Lane) -> tuple[JitModules | WarmCache, ...]:
    """Return the steps of the lane's engine, or none if our toolchain cannot build for the lane."""
    has_tools = all(map(lane.pin_of, (_LISTED, *jit_of(_LISTED).tools)))
    if has_tools and lane.target.cuda and lane.target.toolchain:
        return engine.prebuild if (engine := engine_named(lane.release.wheel.name)) else ()
    if lane.modules:
        raise InputError(
            f"{lane.path} lists modules, which need a runtime with FlashInfer for the pinned "
            "toolchain's CUDA. Remove 'modules', or upgrade the lane."
        )
    return ()


def chosen_modules(lane: Lane, archs: Archs) -> dict[str, Modules]:
    """Choose each package's modules.

    A build for several architectures gets the modules of all, as Bazel needs their names before
    it knows the architectures.
    """
    listed = {_LISTED: list(lane.modules)} if lane.modules else {}
    names = {package: set(modules) for package, modules in listed.items()}
    for step in _prebuild_steps(lane):
        if isinstance(step, JitModules):
            for arch in ARCHITECTURES if len(archs) > 1 else archs:
                names.setdefault(step.package, set()).update(step.names(arch))
    return {name: Modules(sorted(each), listed.get(name, [])) for name, each in names.items()}


def tool_pins(lane: Lane, package: str, modules: Modules) -> list[Pin]:
    """List the wheels that generating and compiling a package's modules reads."""
    jit = jit_of(package)
    # The lane's own ninja may be for another CPU than the one that builds.
    names = {*jit.tools, *(jit.tools_for_listed if modules.required else ())} - {"ninja"}
    return [*(pin for pin in lane.runtime if pin.name in names), *read_lock(required_lock("ninja"))]


def _compile_modules(lane: Lane, package: Package, archs: Archs) -> dict[str, Argument]:
    """Return the index and the libraries of a package's modules, as a packing step takes them."""
    modules, target = chosen_modules(lane, archs)[package.name], lane.target.on(*archs)
    jobs = {name: f"{job_name(name)}.zip" for name in modules.names}
    # An edit repeats this step, but only the compiles whose jobs then differ.
    described = Step(
        step_name(package.name, archs, "modules"),
        "prebuilt.describing.describe_modules",
        {
            "overlay": package.apply(archs).output,
            "wheel": package.upstream,
            "tools": tool_pins(lane, package.name, modules),
            "names": modules.names,
            "required": modules.required,
            "target": target,
        },
        f"Reading how {package.spec.release} compiles its modules",
        [describing.INDEX, describing.HEADERS, *jobs.values()],
    )
    shared = [Output(described, describing.HEADERS)]
    cores = PARALLEL_COMPILES if jit_of(package.name).has_many_sources else 1
    libraries = [
        compile_job(Output(described, job), shared, target, name, 2 * cores, cores)
        for name, job in jobs.items()
    ]
    return {"index": described.output, "libraries": libraries}


def wheels_with_modules(lane: Lane, package: Package, archs: Archs) -> list[Output]:
    """Return a package's wheel and, if its modules are not inside that, the wheel with those."""
    if not (modules := chosen_modules(lane, archs).get(package.name)):
        return [package.wheel(archs).output]
    if jit_of(package.name).wheel:
        return [package.wheel(archs).output, _separate_wheel(lane, package, archs)]
    packed = Step(
        step_name(package.name, archs, "modules_overlay"),
        "prebuilt.packing.pack_overlay",
        _compile_modules(lane, package, archs),
        f"Compressing the modules of {package.spec.release}",
        [OVERLAY],
    )
    # pip must see another list of modules as another version.
    label = ".m" + hashlib.sha256(repr(modules.names).encode()).hexdigest()[:8]
    return [package.wheel(archs, [packed.output], label).output]


def _separate_wheel(lane: Lane, package: Package, archs: Archs) -> Output:
    """Pack modules as a wheel. Each architecture has its own builds, so several are merged."""
    jit, version = jit_of(package.name), package.version(archs, package.label)
    file = f"{jit.wheel}-{version}-py3-none-{lane.target.wheel_platform}.whl"
    name, message = step_name(package.name, archs, "modules_wheel"), f"Compressing {file}"
    if len(archs) > 1:
        wheels = [_separate_wheel(lane, package, (arch,)) for arch in archs]
        function = "prebuilt.packing.merge_wheels"
        return Step(name, function, {"wheels": wheels, "file": file}, message, [file]).output
    compiled, target = _compile_modules(lane, package, archs), lane.target.on(*archs)
    return Step(
        name,
        "prebuilt.packing.pack_wheel",
        {**compiled, "lookup": jit.lookup, "target": target, "file": file},
        message,
        [file],
        arch=str(target.arch),
    ).output


def warm_cache_wheels(lane: Lane, runner: Runner) -> list[Output]:
    """Return the wheels with what the engine would work out at its first start.

    Collecting that runs the unpatched engine, so it takes the lane's lock for this machine's CPU.
    The answers hold for every CPU.
    """
    lock = lane.lock_for(host.cpu())
    if not lock or lock.python != DEFAULT_PYTHON:
        return []
    engine, wheels = Package(Series(Spec(lock.release, lock.target), []), runner), []
    for cache in (step for step in _prebuild_steps(lock) if isinstance(step, WarmCache)):
        script = f"engines/embedded/{cache.collector}.py"
        runtime = [pin for pin in lock.runtime if pin.file.endswith(".whl")]
        collected = Step(
            step_name(cache.wheel, (), "collect"),
            "prebuilt.warm_cache.collect",
            {"collector": script, "wheels": [engine.upstream, *runtime], "python": Tool("python")},
            f"Inspecting the models of {lock.release}",
            [warm_cache.INDEX],
            COMPILED,
            code=["steps/prebuilt/warm_cache.py", script, "fetch/unpacking.py"],
            memory_gb=2,
            placement="local",
        )
        file = f"{cache.wheel}-{lock.release.version}-py3-none-any.whl"
        packed = Step(
            step_name(cache.wheel, (), "wheel"),
            "prebuilt.packing.pack_warm_cache",
            {"index": collected.output, "installer": cache.installer, "file": file},
            f"Compressing {file}",
            [file],
        )
        wheels.append(packed.output)
    return wheels
