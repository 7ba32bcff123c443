"""Finds the kernels that a GPU would get only as PTX, and replaces them with machine code."""

import hashlib
from collections.abc import Iterator, Mapping

from enginekiln.base.reporting import warn
from enginekiln.gpu.backend import Arch, Archs
from enginekiln.gpu.nvidia import fatbin


def needed(data: bytes | bytearray, gpus: Archs, source: str) -> Iterator[tuple[Arch, bytes]]:
    """Yield the PTX that the driver would compile for each GPU, as a container of its own."""
    for container in fatbin.containers(data, source):
        for gpu in gpus:
            if (image := container.chosen(gpu)) and not image.is_native:
                yield gpu, fatbin.standalone(fatbin.body_of(data, [image]))


def cubin_name(code: bytes, gpu: Arch) -> str:
    """Name the cubin that is compiled from a container of PTX for a GPU."""
    return f"{hashlib.sha256(code).hexdigest()[:20]}.{gpu}"


def replace_with_cubins(
    data: bytearray, gpus: Archs, cubins: Mapping[str, bytes], source: str
) -> bool:
    """Put cubins in the place of their PTX, and say whether the library changed.

    `cubins` holds containers by `cubin_name`, and PTX that has none there stays. A container in the
    library cannot grow, because the next one follows it, so PTX also stays if its cubin is larger.
    """
    changed, too_large = False, 0
    for container in fatbin.containers(data, source):
        chosen = {gpu: image for gpu in gpus if (image := container.chosen(gpu))}
        if all(image.is_native for image in chosen.values()):
            continue
        bodies, has_cubin = [], False
        for gpu, image in chosen.items():
            body = fatbin.body_of(data, [image])
            if not image.is_native and (
                cubin := cubins.get(cubin_name(fatbin.standalone(body), gpu))
            ):
                body, has_cubin = fatbin.without_header(cubin), True
            bodies.append(body)
        if not has_cubin:
            continue
        if len(body := b"".join(dict.fromkeys(bodies))) > len(container.body):
            too_large += 1
        else:
            fatbin.refill(data, container, body)
            changed = True
    if too_large:
        warn(f"{source} has no room for {too_large} of its cubins, so the PTX of those stays")
    return changed
