"""Tells which vendor's GPUs a base is for, and keeps another vendor's builds out of its lock.

The usual index has torch, Triton and their like built for CUDA. ROCm's builds have the same names,
so a resolver that is left alone mixes the two.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from enginekiln.base.derived import cached
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say
from enginekiln.engines import ENGINES, engine_of, holds_kernels
from enginekiln.fetch.origins import origin_of
from enginekiln.fetch.pin import Pin, canonical_name
from enginekiln.fetch.pip_client import pip_client
from enginekiln.gpu.arch import BACKENDS, DEFAULT_VENDOR, backend_named_in
from enginekiln.gpu.backend import Backend
from enginekiln.lanes.lane import Lane, Release
from enginekiln.lanes.newest import offered_versions
from enginekiln.lanes.releases import derived_folder, named_file
from enginekiln.lanes.specs import Spec, pin_at
from enginekiln.patches.requirements import applies, needs_of
from enginekiln.wheels.binaries import backend_of_wheel
from enginekiln.wheels.wheel import Wheel

# An engine that requires one of these is for that vendor, though it has no GPU code itself.
_VENDOR_BY_REQUIREMENT = {"cuda-python": "nvidia", "amd-aiter": "amd"}
# Each build of these has one vendor's GPU code, and its version need not say whose.
_WITH_GPU_CODE = ("torchvision", "torchaudio", "flash-attn", "sgl-kernel", *ENGINES)


def installed_versions(release: Release) -> dict[str, str]:
    """Return the versions beside a base that was taken from an environment or image."""
    if neighbours := origin_of(release.wheel).neighbours:
        with suppress(InputError):  # The environment or image may be gone.
            return dict(neighbours(release.wheel))
    return {}


def _backend_of_pin(pin: Pin) -> Backend | None:
    """Tell a wheel's vendor by its version or its GPU code. Every build asks, so it is cached."""

    def write(out: Path) -> None:
        with Wheel(named_file(pin)) as wheel:
            # Other packages, such as Triton, may have libraries for both vendors.
            can_tell = backend_named_in(pin.version) or holds_kernels(engine_of(wheel))
            found = backend_of_wheel(wheel) if can_tell else None
        out.write_text(found.vendor if found else "")

    return BACKENDS.get(cached(derived_folder(pin) / "vendor", write).read_text())


def backend_of_release(release: Release) -> Backend | None:
    """Tell a base's vendor by its version, its GPU code, or the packages installed beside it."""
    if found := _backend_of_pin(release.wheel):
        return found
    if "torch" not in (installed := installed_versions(release)):
        return None
    by_torch = (each for each in BACKENDS.values() if each.has_torch_libraries(installed))
    # The version of a torch that was built from source names only its commit.
    by_aiter = BACKENDS["amd"] if "amd-aiter" in installed else None
    return backend_named_in(installed["torch"]) or next(by_torch, by_aiter)


def backend_of_spec(spec: Spec) -> Backend | None:
    """Return the backend that a lane or a base is for, or None if it may be for any."""
    if spec.lane:
        return BACKENDS[spec.lane.vendor]
    # An install may have been made without its requirements.
    if (found := backend_of_release(spec.release)) or origin_of(spec.release.wheel).neighbours:
        return found
    with Wheel(named_file(spec.release.wheel)) as wheel:
        needs = needs_of(wheel) if engine_of(wheel).serves else []
    for need in (need for need in needs if applies(need, spec.target.python, spec.target.cpu)):
        if vendor := _VENDOR_BY_REQUIREMENT.get(canonical_name(need.name)):
            return BACKENDS[vendor]
    return None


def builds_on_indexes(spec: Spec, backend: Backend | None) -> dict[str, list[Version]]:
    """List the versions of the vendor's own builds that a lane's indexes offer, newest first.

    If the base does not tell the `backend`, the torch on those indexes does.
    """

    def offered(name: str) -> list[Version]:
        pages = (offered_versions(pip_client().only(index), name, ()) for index in spec.indexes)
        return sorted({version for page in pages for version in page}, reverse=True)

    if not backend:
        backend = next((backend_named_in(str(version)) for version in offered("torch")), None)
    found = {name: offered(name) for name in (backend.own_builds if backend else ())}
    return {name: versions for name, versions in found.items() if versions}


def installed_builds(
    spec: Spec, backend: Backend | None, installed: Mapping[str, str], left_out: Collection[str]
) -> list[Pin]:
    """Pin the vendor's own builds from the base's environment or image, unless an index is named.

    An image's torch is often on no index at all.
    """
    if not (backend and backend.own_builds) or spec.indexes:
        return []
    wheel, pins = spec.release.wheel, []
    place = str(wheel.location).rpartition("#")[0]
    for name, version in sorted(installed.items()):
        is_own = name in backend.own_builds or name.startswith(backend.package_prefixes)
        if (is_own or backend.is_named_in(version)) and name not in (wheel.name, *left_out):
            say(f"Pinning {name} {version} as {place} has it")
            pins.append(pin_at(origin_of(wheel), f"{place}#{name}", spec.target.cpu))
    return pins


def require_own_gpu_code(lane: Lane) -> None:
    """Refuse a lock with a wheel whose GPU code shows that it is another vendor's."""
    for pin in (pin for pin in lane.runtime if pin.name in _WITH_GPU_CODE):
        # An index's build is the default vendor's unless its version says so, and may be huge.
        if pin.file.endswith("-any.whl") or (lane.vendor == DEFAULT_VENDOR and not pin.origin):
            continue
        with Wheel(named_file(pin)) as wheel:
            if (found := backend_of_wheel(wheel)) and found.vendor != lane.vendor:
                raise lane.mixed_vendors(pin, found)
