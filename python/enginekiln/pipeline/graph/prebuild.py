"""The prebuild steps that an engine lists: its JIT modules, and its warm cache."""

import hashlib

from enginekiln.base import host
from enginekiln.engines import jit_of
from enginekiln.engines.engine import WarmCache
from enginekiln.gpu.arch import Archs
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.specs import Spec
from enginekiln.lanes.target import DEFAULT_PYTHON
from enginekiln.pipeline.graph.compiles import COMPILED
from enginekiln.pipeline.graph.module_choice import ModuleChoice, prebuild_steps
from enginekiln.pipeline.graph.modules import ModuleBuilder
from enginekiln.pipeline.graph.package import Package, step_name
from enginekiln.pipeline.runner import Runner
from enginekiln.pipeline.selection import Series
from enginekiln.pipeline.step import Output, Step, Tool
from enginekiln.steps.overlay import OVERLAY
from enginekiln.steps.prebuilt import warm_cache


def wheels_with_modules(choice: ModuleChoice, package: Package, archs: Archs) -> list[Output]:
    """Return a package's wheel and, if its modules are not inside that, the wheel with those."""
    if package.name not in choice.packages:
        return [package.wheel(archs).output]
    if jit_of(package.name).wheel:
        return [package.wheel(archs).output, _separate_wheel(choice, package, archs)]
    packed = Step(
        step_name(package.name, archs, "modules_overlay"),
        "prebuilt.packing.pack_overlay",
        ModuleBuilder(choice, package).build(archs),
        f"Compressing the modules of {package.spec.release}",
        [OVERLAY],
    )
    label = _label(choice, package, archs)
    return [package.wheel(archs, [packed.output], label).output]


def _label(choice: ModuleChoice, package: Package, archs: Archs) -> str:
    """Return the part of a version by which pip tells one list of modules from another."""
    # Bazel needs the version of a build for several architectures before it knows which they are.
    wanted = choice.wanted(package.name, choice.archs if len(archs) > 1 else archs)
    return ".m" + hashlib.sha256(repr(sorted(wanted)).encode()).hexdigest()[:8]


def _separate_wheel(choice: ModuleChoice, package: Package, archs: Archs) -> Output:
    """Pack modules as a wheel. Each architecture has its own builds, so several are merged."""
    jit, target = jit_of(package.name), choice.lane.target.on(*archs)
    every = choice.wanted(package.name, choice.archs).values()
    label = "" if all(each.is_default for each in every) else _label(choice, package, archs)
    version = package.version(archs, package.label + label)
    file = f"{jit.wheel}-{version}-py3-none-{target.wheel_platform}.whl"
    name, message = step_name(package.name, archs, "modules_wheel"), f"Compressing {file}"
    if len(archs) > 1:
        wheels = [_separate_wheel(choice, package, (arch,)) for arch in archs]
        function = "prebuilt.packing.merge_wheels"
        return Step(name, function, {"wheels": wheels, "file": file}, message, [file]).output
    compiled = ModuleBuilder(choice, package).build(archs)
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
    for cache in (step for step in prebuild_steps(lock) if isinstance(step, WarmCache)):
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
