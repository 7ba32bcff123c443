"""The steps of the layers that hold no wheel: the system, Python, programs and declared files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from enginekiln.base import document, host
from enginekiln.base.derived import size_and_mtime
from enginekiln.base.errors import InputError
from enginekiln.base.folders import lock_path
from enginekiln.base.reporting import note
from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.lanes.image_settings import ImageFile
from enginekiln.lanes.target import DEFAULT_PYTHON, Target
from enginekiln.oci import blobs
from enginekiln.pipeline.step import Argument, Cache, Data, Output, Step, Tool

_LAYERS = Cache(lambda key: blobs.cache_path(f"layers-{key}"), size_and_mtime)
_LARGE_FILE = 256 << 10
# The arguments that give a step the system: our own layer, or a base image.
System = Mapping[str, Argument]


def layer_step(name: str, function: str, arguments: Mapping[str, Argument], what: str) -> Step:
    """Return a cached step of `steps.image`."""
    return Step(name, f"image.{function}", arguments, f"Packing {what}", cache=_LAYERS, memory_gb=2)


def _conda_layer(name: str, pins: Sequence[Pin], what: str, **more: Argument) -> Output:
    lock = Data("lock.json", document.render({"packages": [pin.fields() for pin in pins]}))
    arguments: dict[str, Argument] = {"lock": lock, "archives": list(pins), "zstd": Tool("zstd")}
    return layer_step(f"lane.conda_{name}", f"system.pack_{name}", arguments | more, what).output


def _pins(cpu: str, *locks: str) -> list[Pin]:
    """Read toolchain locks, where the packages of a later one replace those of an earlier one."""
    pins = (pin for lock in locks for pin in read_lock(lock_path(lock, cpu)))
    return list({pin.name: pin for pin in pins}.values())


def _python_pins(version: str, cpu: str) -> list[Pin]:
    if not lock_path("image", cpu).exists():
        raise InputError(f"enginekiln pins no Python for {cpu} images. Build a bundle instead.")
    if version == DEFAULT_PYTHON:
        return _pins(cpu, "image")
    if not (path := lock_path(name := f"image_python_{version.replace('.', '_')}", cpu)).exists():
        others = (int(each.stem.rpartition("_")[2]) for each in path.parent.glob("image_python_*"))
        versions = " ".join(f"3.{n}" for n in sorted({*others, int(DEFAULT_PYTHON[2:])}))
        raise InputError(
            f"the lane is locked for Python {version}, which enginekiln does not pin for {cpu}. "
            f"Lock it with --python, and one of: {versions}"
        )
    # Only some builds of Python have their shared library in a package of its own.
    pins = _pins(cpu, "image", name)
    return [pin for pin in pins if pin.name != "libpython" or pin.version.startswith(f"{version}.")]


def bytecode_python(version: str) -> Tool | Output:
    """Return a Python for this machine that compiles bytecode for an image's version."""
    if version == DEFAULT_PYTHON:
        return Tool("python")
    (pin,) = (pin for pin in _python_pins(version, host.cpu()) if pin.name == "python")
    arguments: dict[str, Argument] = {"archive": pin, "zstd": Tool("zstd")}
    return layer_step("lane.python", "system.unpack_python", arguments, f"Python {version}").output


def python_layers(target: Target) -> list[Output]:
    """Pack Python with its compilers, and the tools that every image has."""
    pins, python = _python_pins(target.python, target.cpu), bytecode_python(target.python)
    return [
        _conda_layer("python", pins, "Python and the compilers", python=python),
        _conda_layer("tools", _pins(target.cpu, "image_tools"), "the system's tools"),
    ]


def package_layers(pins: Sequence[Pin]) -> list[Output]:
    return [_conda_layer("packages", pins, "the declared packages")] if pins else []


def system_layer(target: Target, packages: Sequence[Pin]) -> Output:
    """Pack a root file system, with the oldest glibc that fits. A newer one needs a newer CPU."""
    folder = lock_path("system", target.cpu).parent
    choices = [(), *((path.stem,) for path in sorted(folder.glob("system_glibc_*")))]
    for newer in choices:
        pins = _pins(target.cpu, "system", *newer)
        (glibc,) = (pin.version for pin in pins if pin.name.startswith("sysroot_"))
        if int(glibc[2:]) >= int(target.glibc[2:]):
            break
    else:
        raise InputError(
            f"the lane's wheels need glibc {target.glibc}, and enginekiln pins {glibc}. "
            "Give --base an image with a newer one."
        )
    if newer:
        note(f"the lane's wheels need glibc {target.glibc}, so its image needs a CPU with AVX2")
    if "bash" not in {pin.name for pin in (*pins, *packages)}:
        note(
            f"no shell is pinned for {target.cpu}, and ninja needs one to compile a kernel that is "
            "not prebuilt. If your model has such kernels, declare `packages: [bash, coreutils]` "
            "for the image, or give --base, as in ubuntu:24.04"
        )
    return _conda_layer("system", pins, "the system")


def link_layer(layers: list[Output], system: System, has_runtime: bool, target: Target) -> Output:
    """Link what the layers offer into the system's folders."""
    arguments = {**system, "layers": layers, "has_runtime": has_runtime, "target": target}
    step = layer_step("lane.links", "files.pack_links", arguments, "the links to those")
    return replace(step, placement="in place" if "base" in system else "").output


def file_layers(files: Mapping[str, ImageFile], system: System, target: Target) -> Iterator[Output]:
    """Pack the declared files. Each large one has its own layer, which other edits leave alone."""
    groups: dict[str, list[str]] = {}
    for path, file in sorted(files.items()):
        is_large = isinstance(file.source, bytes) and len(file.source) > _LARGE_FILE
        groups.setdefault(path if is_large else "", []).append(path)
    # The small ones come last, so that the modes of the declared folders hold.
    for number, (_, paths) in enumerate(sorted(groups.items(), reverse=True)):
        listing, contents = [], list[Data]()
        for path in paths:
            source, mode, link, owner = files[path]
            listing.append((path, mode, link, owner, None if source is None else len(contents)))
            contents += [Data(str(len(contents)), source)] if isinstance(source, bytes) else []
        arguments = {
            **system,
            "listing": Data("listing.json", json.dumps(listing).encode()),
            "contents": contents,
            "target": target,
        }
        name, message = f"lane.files_{number}", "Packing the declared files"
        placement = "in place" if "base" in system else ""
        yield Step(name, "image.files.pack_files", arguments, message, placement=placement).output
