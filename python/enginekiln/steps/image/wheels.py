"""The steps that pack wheels as layers: the runtime, each package's base, and its patched files."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import BACKENDS
from enginekiln.lanes.lane import Lane
from enginekiln.steps.image import bytecode
from enginekiln.steps.image.installing import Scheme, install, unchanged
from enginekiln.steps.image.layer import LayerFiles, LayerKind, whiteouts, write_layer_set
from enginekiln.steps.wheelhouse import require_needs
from enginekiln.wheels.licenses import licenses_of
from enginekiln.wheels.wheel import Wheel

_LIBRARY = re.compile(r"\.so(\.\d+)*$")


def layer_kind_of(pin: Pin) -> LayerKind:
    """Choose a package's layer, so that a change to a small one leaves CUDA and torch alone."""
    if any(pin.name.startswith(backend.package_prefixes) for backend in BACKENDS.values()):
        return LayerKind.CUDA
    is_large = pin.name.startswith(("torch", "triton", "flashinfer-"))
    return LayerKind.TORCH if is_large else LayerKind.RUNTIME


def pack_runtime(*, runtime: Sequence[Path], python: Path, out: Path) -> None:
    """Write the layers of the runtime's packages that are not patched."""
    layers: dict[LayerKind, LayerFiles] = {}
    scheme, licenses = Scheme.of(bytecode.version_of(python)), {}
    with ExitStack() as stack:
        for pin, path in sorted((Pin.of_wheel(path.name), path) for path in runtime):
            wheel = stack.enter_context(Wheel(path))
            layers.setdefault(layer_kind_of(pin), {}).update(install(wheel, scheme))
            licenses[pin.file] = licenses_of(wheel)
        layers = {kind: files | bytecode.compiled(files, python) for kind, files in layers.items()}
        write_layer_set(out, layers, licenses=licenses)


def pack_base(*, pruned: Path, python: Path, out: Path) -> None:
    """Write the layer of a pruned wheel, before its patches."""
    with Wheel(pruned) as wheel:
        files = install(wheel, Scheme.of(bytecode.version_of(python)))
        files |= bytecode.compiled(files, python)
        write_layer_set(out, {LayerKind.BASE: files}, _name(pruned))


def pack_changes(
    *, built: Path, pruned: Path | None = None, lane: Lane, python: Path, out: Path
) -> None:
    """Write the files in which a built wheel differs from its pruned base.

    Compiled libraries get a layer of their own, because they change less often than Python files.
    """
    require_needs(built, lane)
    scheme, present, hidden = Scheme.of(lane.python), set[str](), LayerFiles()
    with Wheel(built) as wheel:
        if pruned:
            with Wheel(pruned) as parent:
                present = unchanged(wheel, parent)
                before, after = ({*scheme.places(w).values()} for w in (parent, wheel))
            gone = before - after
            hidden = whiteouts(*(bytecode.with_paths(each, lane.python) for each in (gone, after)))
        files = install(wheel, scheme, present)
        libraries = {path: files.pop(path) for path in list(files) if _LIBRARY.search(path)}
        files |= bytecode.compiled(files, python) | hidden
        layers = {LayerKind.COMPILED: libraries, LayerKind.PATCHED: files}
        write_layer_set(out, layers, _name(built), built=[wheel])


def _name(wheel: Path) -> str:
    return Pin.of_wheel(wheel.name).name
