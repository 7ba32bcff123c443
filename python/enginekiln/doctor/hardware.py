"""Checks that an engine's GPU code runs on the GPUs, and that the driver is new enough."""

from collections.abc import Iterator

from enginekiln.doctor.environment import CudaVersion, Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu.arch import archs_of, format_archs
from enginekiln.gpu.nvidia import devices, fatbin

# PTX X.Y needs CUDA (X+4).Y, except for these versions.
_CUDA_FOR_PTX = {(8, 6): (12, 7), (8, 7): (12, 8), (8, 8): (12, 9)}
_FIRST_DRIVER_BRANCH = {CudaVersion(12, 0): 525, CudaVersion(13, 0): 580}


def _old_driver(problem: str, needed: CudaVersion) -> Finding:
    fix = f"install an NVIDIA driver for CUDA {needed}"
    if branch := _FIRST_DRIVER_BRANCH.get(needed):
        fix += f" (branch {branch} or later)"
    return Finding("error", "driver", problem, fix)


def check_driver(torch_cuda: CudaVersion | None, driver: CudaVersion) -> Iterator[Finding]:
    """Check the driver against torch. Native code runs on any driver of its major version."""
    if torch_cuda and driver.major < torch_cuda.major:
        problem = f"torch is built for CUDA {torch_cuda}, and the driver runs {driver}"
        yield _old_driver(problem, torch_cuda._replace(minor=0))


def check_gpu_code(
    engine: Installed, gpus: list[devices.Gpu], driver: CudaVersion | None
) -> Iterator[Finding]:
    """Check that the engine has code for each GPU, and that the driver can compile its PTX."""
    built_for = manifest.archs if (manifest := engine.manifest) else ()
    others = [gpu for gpu in gpus if built_for and gpu.arch not in map(str, built_for)]
    for gpu in {gpu.arch: gpu for gpu in others}.values():
        held = format_archs(built_for)
        problem = f"{engine.name} holds GPU code for {held}, and the {gpu.name} is {gpu.arch}"
        fix = f"install the {engine.name} wheel for {gpu.arch}"
        yield Finding("error" if others == gpus else "warning", "gpu", problem, fix)
    archs = archs_of([gpu for gpu in gpus if gpu not in others])
    libraries = engine.folder.rglob("*.so") if archs else ()
    containers = [c for path in libraries for c in fatbin.containers(path.read_bytes(), str(path))]
    for arch in archs:
        images = [image for container in containers for image in container.serving(arch)]
        if containers and not images:
            fix = f"install a release of {engine.name} that supports {arch}"
            yield Finding("error", "gpu", f"{engine.name} has no GPU code that runs on {arch}", fix)
        if driver and (ptx_versions := [image.version for image in images if not image.is_native]):
            major, minor = max(ptx_versions)
            needed = CudaVersion(*_CUDA_FOR_PTX.get((major, minor), (major + 4, minor)))
            if driver < needed:
                task = f"on {arch} the driver must compile {engine.name}'s PTX {major}.{minor}"
                yield _old_driver(f"{task}, which is newer than its CUDA {driver}", needed)
