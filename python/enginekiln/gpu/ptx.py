"""The code that reaches a GPU only as PTX, and putting cubins in its place."""

import hashlib
from collections.abc import Iterator, Mapping

from enginekiln.base.reporting import warn
from enginekiln.gpu import fatbin
from enginekiln.gpu.arch import Arch, Archs

# Each is a container with one image, by `cubin_name`.
Cubins = Mapping[str, bytes]


def needed(data: bytes | bytearray, gpus: Archs, source: str) -> Iterator[tuple[Arch, bytes]]:
    """What the driver would compile for each GPU, as a container of its own."""
    for container in fatbin.containers(data, source):
        for gpu in gpus:
            if (image := container.chosen(gpu)) and not image.is_native:
                yield gpu, fatbin.standalone(fatbin.body_of(data, [image]))


def name_of(code: bytes) -> str:
    return hashlib.sha256(code).hexdigest()[:20]


def cubin_name(code: bytes, gpu: Arch) -> str:
    return f"{name_of(code)}.{gpu}"


def fill(data: bytearray, gpus: Archs, cubins: Cubins, source: str) -> bool:
    """Say whether anything changed. A container cannot grow, as the next one lies behind it."""
    changed, cramped = False, 0
    for container in fatbin.containers(data, source):
        chosen = {gpu: image for gpu in gpus if (image := container.chosen(gpu))}
        if all(image.is_native for image in chosen.values()):
            continue
        bodies = []
        for gpu, image in chosen.items():
            body = fatbin.body_of(data, [image])
            if not image.is_native:
                body = fatbin.without_header(cubins[cubin_name(fatbin.standalone(body), gpu)])
            bodies.append(body)
        if len(body := b"".join(dict.fromkeys(bodies))) > len(container.body):
            cramped += 1
        else:
            fatbin.refill(data, container, body)
            changed = True
    if cramped:
        warn(f"{source} has no room for {cramped} of its cubins, so the PTX of those stays")
    return changed
