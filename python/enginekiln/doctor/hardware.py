"""An installed engine's GPU code against the GPUs and the driver."""

from collections.abc import Iterator

from enginekiln.doctor.environment import Installed
from enginekiln.doctor.finding import Finding
from enginekiln.gpu.arch import ARCHITECTURES, Arch, format_archs
from enginekiln.gpu.nvidia import devices, fatbin
from enginekiln.gpu.nvidia.fatbin import arch_from_number
from enginekiln.wheels.manifest import Manifest

Version = tuple[int, int]
# The first CUDA release that reads each PTX version, where it does not have the same minor.
_LATE_PTX = {(8, 6): (12, 7), (8, 7): (12, 8), (8, 8): (12, 9)}
_DRIVERS = {12: 525, 13: 580}


def _cuda_for_ptx(ptx: Version) -> Version:
    return _LATE_PTX.get(ptx, (ptx[0] + 4, ptx[1]))


def _upgrade(cuda: Version) -> str:
    branch = (
        f" (branch {_DRIVERS[cuda[0]]} or later)" if cuda[0] in _DRIVERS and not cuda[1] else ""
    )
    return "install an NVIDIA driver for CUDA {}.{}".format(*cuda) + branch


def check_driver(torch_cuda: Version | None, driver: Version) -> Iterator[Finding]:
    # Native code runs on any driver of its major version.
    if torch_cuda and driver[0] < torch_cuda[0]:
        problem = "torch is built for CUDA {}.{}, and the driver runs {}.{}"
        yield Finding(
            "error", "driver", problem.format(*torch_cuda, *driver), _upgrade((torch_cuda[0], 0))
        )


def check_gpu_code(
    engine: Installed, built: Manifest | None, cards: list[devices.Gpu], driver: Version | None
) -> Iterator[Finding]:
    foreign = [card for card in cards if built and card.arch not in map(str, built.archs)]
    for card in {card.arch: card for card in foreign}.values():
        assert built
        level = "error" if len(foreign) == len(cards) else "warning"
        held = format_archs(built.archs)
        problem = f"{engine.name} holds GPU code for {held}, and the {card.name} is {card.arch}"
        yield Finding(
            level, "gpu", problem, devices.advice(engine.name, card, [*map(str, ARCHITECTURES)])
        )
    archs = sorted({arch_from_number(int(card.arch[2:])) for card in cards if card not in foreign})
    served: dict[Arch, list[fatbin.Image]] = {arch: [] for arch in archs}
    has_code = False
    for library in engine.folder.rglob("*.so") if archs else ():
        for container in fatbin.containers(library.read_bytes(), str(library)):
            has_code = True
            for arch in archs:
                served[arch] += container.serving(arch)
    for arch, images in served.items():
        if has_code and not images:
            fix = f"install a release of {engine.name} that supports {arch}"
            yield Finding("error", "gpu", f"{engine.name} has no GPU code that runs on {arch}", fix)
        ptx = [image.version for image in images if not image.is_native]
        if ptx and driver and driver < (needed := _cuda_for_ptx(max(ptx))):
            major, minor = max(ptx)
            problem = (
                f"on {arch} the driver must compile {engine.name}'s PTX {major}.{minor}, "
                f"which is newer than its CUDA {driver[0]}.{driver[1]}"
            )
            yield Finding("error", "driver", problem, _upgrade(needed))
