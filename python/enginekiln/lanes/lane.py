"""Reads and writes lanes. A lane is one base release, its series of patches, and its runtime.

A lane has one series, in `patches/NAME`, and one lock file for each CPU. The first lock is
`third_party/lanes/NAME.json`, and each later one is `third_party/lanes/CPU/NAME.json`. It may
also declare its image, in `images/NAME.yaml`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document, transaction
from enginekiln.base.errors import InputError
from enginekiln.base.folders import project_folder
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.base.text import decode
from enginekiln.engines import engine_named, package_name
from enginekiln.engines.external import external_of
from enginekiln.fetch.origins import anchored, unanchored
from enginekiln.fetch.pin import Pin
from enginekiln.gpu.arch import BACKENDS, DEFAULT_VENDOR
from enginekiln.gpu.backend import Backend
from enginekiln.lanes.image_settings import ImageSettings, settings_path
from enginekiln.lanes.platforms import PLATFORMS, installs_on
from enginekiln.lanes.target import Target
from enginekiln.patches.series import companion_folders
from enginekiln.wheels.manifest import Packages
from enginekiln.wheels.wheel import Wheel

LANES = Path("third_party/lanes")
_TORCH_BUILD = "torch/version.py"


class Release(NamedTuple):
    """The pinned files of a package that patches apply to."""

    wheel: Pin
    sdist: Pin | None = None  # What the wheel was built from.
    source: Pin | None = None  # A source tree, whose files replace the wheel's and the sdist's.
    # The other repositories whose sources the patches change, and their submodules.
    externals: tuple[Pin, ...] = ()

    @classmethod
    def from_fields(cls, fields: document.Fields) -> "Release":
        sdist, source = (
            Pin.from_fields(p) if p else None for p in map(fields.get, ("sdist", "source"))
        )
        if source and not sdist:
            raise KeyError("sdist")
        externals = tuple(map(Pin.from_fields, fields.get("externals", ())))
        return cls(Pin.from_fields(fields["wheel"]), sdist, source, externals)

    def fields(self) -> dict[str, object]:
        return {
            "wheel": self.wheel.fields(),
            "sdist": self.sdist and self.sdist.fields(),
            **({"source": self.source.fields()} if self.source else {}),
            **({"externals": [pin.fields() for pin in self.externals]} if self.externals else {}),
        }

    def moved(self, move: Callable[[Pin], Pin]) -> "Release":
        """Return the release with `move` applied to its pins that may hold a local path."""
        sdist, source = (pin and move(pin) for pin in (self.sdist, self.source))
        return self._replace(wheel=move(self.wheel), sdist=sdist, source=source)

    @property
    def pins(self) -> list[Pin]:
        return [*filter(None, (self.wheel, self.sdist, self.source)), *self.externals]

    @property
    def externals_in_tree(self) -> list[Pin]:
        """The repositories that become folders of the source tree."""
        return [pin for pin in self.externals if external_of(f"{pin.name}/")]

    @property
    def folders(self) -> tuple[str, ...]:
        """Where its sdist has the package's sources, if that is a commit with other packages."""
        engine = engine_named(self.wheel.name)
        return engine.folders if engine else ()

    @property
    def version(self) -> str:
        return (self.source or self.wheel).version

    @property
    def hashes(self) -> list[str]:
        """The hashes of its files, which identify it wherever the files came from."""
        return [pin.sha256 for pin in self.pins]

    def has_base_of(self, other: "Release") -> bool:
        """Say whether both have the same unpatched engine, whichever sources are pinned for it."""
        own, theirs = ([pin and pin.sha256 for pin in (x.wheel, x.source)] for x in (self, other))
        return own == theirs

    def with_sources_of(self, other: "Release") -> "Release":
        """Take `other`'s external repositories, and its sdist if this release has none."""
        return self._replace(sdist=self.sdist or other.sdist, externals=other.externals)

    @property
    def is_on_an_index(self) -> bool:
        return not (self.source or self.wheel.origin)

    def __str__(self) -> str:
        return f"{self.wheel.name} {self.version}"


class Replacement(NamedTuple):
    """A requirement of the engine that cannot be locked, and the version used in its place."""

    name: str
    upstream_version: str
    version: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Companion(NamedTuple):
    """A package of a lane's runtime, and the folder for its patches, which need not exist."""

    pin: Pin
    patches: Path


class Lane(NamedTuple):
    """A lane, as its lock file for one CPU describes it."""

    path: Path
    release: Release
    python: str
    pruned: tuple[str, ...]  # Runtime packages whose GPU code is pruned like the engine's.
    runtime: tuple[Pin, ...]
    extras: dict[str, list[str]]  # For each runtime package, the extras that others require.
    replaced: tuple[Replacement, ...] = ()
    modules: tuple[str, ...] = ()  # FlashInfer modules to prebuild, besides the default ones.
    constraints: Mapping[str, str] = {}  # The user's version constraints, each with its reason.
    cpu: str = DEFAULT_CPU
    indexes: tuple[str, ...] = ()  # Searched before the user's own.
    # The user's overrides: for each package a requirement, a wheel's name, or None to remove it.
    packages: Mapping[str, str | None] = {}
    loosened: tuple[str, ...] = ()  # Runtime packages whose requirements clash with an override.
    vendor: str = DEFAULT_VENDOR  # Of the GPUs that the runtime is for.
    # For runtime packages whose native code is patched: their commit, and then their externals.
    sources: Mapping[str, tuple[Pin, ...]] = {}

    @classmethod
    def from_fields(cls, path: Path, fields: document.Fields) -> "Lane":
        anchor = partial(anchored, workspace=_workspace_of(path))
        modules = fields.get("modules", [])
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise ValueError("'modules' is not a list of names")
        if (vendor := fields.get("vendor", DEFAULT_VENDOR)) not in list(BACKENDS):
            raise ValueError(f"'vendor' is none of: {' '.join(BACKENDS)}")
        lane = cls(
            path=path,
            runtime=tuple(anchor(Pin.from_fields(pin)) for pin in fields["runtime"]),
            release=Release.from_fields(fields).moved(anchor),
            python=fields["python"],
            pruned=tuple(fields["pruned"]),
            replaced=tuple(Replacement(**item) for item in fields.get("replaced", [])),
            cpu=fields.get("cpu", DEFAULT_CPU),
            extras=dict(fields.get("extras", {})),
            modules=tuple(modules),
            constraints=dict(fields.get("constraints", {})),
            indexes=tuple(fields.get("indexes", ())),
            packages=dict(fields.get("packages", {})),
            loosened=tuple(fields.get("loosened", ())),
            vendor=vendor,
            sources=_read_sources(fields.get("sources", ())),
        )
        lane._check_names()
        return lane

    def _check_names(self) -> None:
        """Refuse a lane whose other fields name a package that its runtime lacks."""
        added = [name for name, override in self.packages.items() if override]
        named = {"pruned": self.pruned, "loosened": self.loosened, "packages": added}
        for key, names in named.items():
            if unknown := set(names) - {pin.name for pin in self.runtime}:
                raise ValueError(f"{min(unknown)} is in {key!r} but not in 'runtime'")
        locked = {(pin.name, pin.version) for pin in self.runtime}
        for item in self.replaced:
            if (item.name, item.version) not in locked:
                raise ValueError(f"'replaced' has a {item.name} that 'runtime' lacks")

    @classmethod
    def read(cls, path: Path) -> "Lane":
        transaction.settle(path.parent)
        return document.read(path, partial(cls.from_fields, path))

    def fields(self) -> dict[str, object]:
        stored = partial(unanchored, workspace=self.root)
        optional = ("constraints", "modules", "indexes", "packages", "loosened")
        sources = [{"package": n, **p.fields()} for n, pins in self.sources.items() for p in pins]
        return self.release.moved(stored).fields() | {
            "python": self.python,
            **({"cpu": self.cpu} if self.cpu != DEFAULT_CPU else {}),
            **({"vendor": self.vendor} if self.vendor != DEFAULT_VENDOR else {}),
            "pruned": self.pruned,
            "extras": self.extras,
            **({"replaced": [item._asdict() for item in self.replaced]} if self.replaced else {}),
            **{key: value for key in optional if (value := getattr(self, key))},
            **({"sources": sources} if sources else {}),
            "runtime": [stored(pin).fields() for pin in self.runtime],
        }

    def render(self) -> bytes:
        return document.render(self.fields())

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def target(self) -> Target:
        target, versions = Target(self.cpu, self.python), {p.name: p.version for p in self.runtime}
        target = target.for_vendor(BACKENDS[self.vendor])
        target = target.with_glibc_of(pin.file for pin in (self.release.wheel, *self.runtime))
        return target._replace(cuda=target.backend.runtime_version(versions))

    @property
    def root(self) -> Path:
        """The workspace that holds the lane."""
        return _workspace_of(self.path)

    @property
    def first_path(self) -> Path:
        """The path of the lane's first lock."""
        folder = self.path.parent
        return folder.with_name(self.path.name) if folder.name in PLATFORMS else self.path

    @property
    def patches(self) -> Path:
        """The folder of the lane's series."""
        return self.root / "patches" / self.name

    @property
    def patched_companions(self) -> list[str]:
        """The runtime packages that have a series of their own in this lane."""
        return list(companion_folders(self.patches))

    def image(self) -> ImageSettings:
        """Read what the lane declares for its image."""
        here = workspace_root() or Path()
        is_built_in = self.root == project_folder() and self.root != here.resolve()
        if is_built_in and (users := settings_path(here, self.name)).exists():
            raise InputError(
                f"{users} is for a built-in lane, which cannot be changed here. Move those "
                "settings to a recipe's key `image`, or make your own lane with `enginekiln pin`."
            )
        return ImageSettings.of_lane(self.root, self.name)

    def locks(self) -> list["Lane"]:
        """Return the lane's lock for each CPU, starting with the first."""
        paths = [self.first_path, *later_locks(self.first_path).values()]
        return [self if path == self.path else Lane.read(path) for path in paths]

    def lock_for(self, cpu: str) -> "Lane | None":
        """Return the lane's lock for a CPU, if any. Refuse one that is for another release."""
        first = self if self.path == self.first_path else Lane.read(self.first_path)
        if first.cpu == cpu:
            return first
        if not (path := later_locks(first.path).get(cpu)):
            return None
        lock = Lane.read(path)
        if (lock.cpu, str(lock.release)) != (cpu, str(first.release)):
            raise InputError(
                f"{path} locks {lock.release} for {lock.cpu}, and the lane is at {first.release}. "
                f"Lock it anew with `{first.pin_command(cpu)}`."
            )
        return lock

    def pin_command(self, cpu: str) -> str:
        """Return the command that locks this lane for a CPU."""
        wheel, is_usual = self.release.wheel, self.release.is_on_an_index and not self.indexes
        spec = f"{wheel.name}=={wheel.version}" if is_usual else self.name
        return f"enginekiln pin {self.name} {spec} --cpu {cpu}"

    def require_one_cpu(self) -> None:
        """Refuse a lane with a wheel that does not install on the lane's CPU."""
        for pin in (self.release.wheel, *self.runtime):
            if not installs_on(pin.file, self.cpu):
                raise InputError(
                    f"{pin.file} does not install on {self.target}, which {self.path} is for. "
                    f"Lock it with `{self.pin_command(self.cpu)}`, or name another --cpu."
                )

    def vendor_of_torch(self, fetch: Callable[[Pin], Path]) -> str:
        """Name the vendor that the locked torch is for. `fetch` is called only if in doubt."""
        if not (torch := self.pin_of("torch")):
            return DEFAULT_VENDOR
        versions, backends = {pin.name: pin.version for pin in self.runtime}, BACKENDS.values()
        if known := next((each for each in backends if each.has_torch_libraries(versions)), None):
            return known.vendor
        build = _torch_build(fetch(torch))
        return next((b.vendor for b in backends if re.search(b.torch_build, build)), DEFAULT_VENDOR)

    def require_one_vendor(self) -> None:
        """Refuse a lane with binaries for another vendor's GPUs. Pure Python does no harm."""
        own = BACKENDS[self.vendor]
        binaries = [pin for pin in self.runtime if not pin.file.endswith("-any.whl")]
        for other in (backend for backend in BACKENDS.values() if backend is not own):
            for pin in binaries:
                if pin.name.startswith(other.package_prefixes) or other.is_named_in(pin.version):
                    raise self.mixed_vendors(pin, other)

    def mixed_vendors(self, pin: Pin, other: Backend) -> InputError:
        """Return the error for a package of the runtime that is built for `other`."""
        own = BACKENDS[self.vendor].platform
        return InputError(
            f"the runtime of {self.release} is for {own}, and {pin.file} is for {other.platform}. "
            f"Give `enginekiln pin` an --index with the {own} builds of torch and the engine, or "
            "change that package with --with or --remove."
        )

    def require_gpu_torch(self, fetch: Callable[[Pin], Path]) -> None:
        """Refuse a lane whose torch would see no GPU. `fetch` is called only if in doubt."""
        versions, backend = {pin.name: pin.version for pin in self.runtime}, self.target.backend
        if not (torch := self.pin_of("torch")) or backend.has_torch_libraries(versions):
            return
        build = _torch_build(fetch(torch))
        if advice := backend.torch_advice(versions, self.release.wheel.version, build):
            raise InputError(f"{torch.file} {advice}")

    def pin_of(self, name: str) -> Pin | None:
        return next((pin for pin in self.runtime if pin.name == name), None)

    def packages_for(self, name: str) -> Packages:
        """Return the locked version of each override, if this package must require them.

        That is so for the engine, and for the packages whose own requirements clash with an
        override.
        """
        if name not in (self.release.wheel.name, *self.loosened):
            return {}
        return {name: (pin := self.pin_of(name)) and pin.version for name in self.packages}

    @property
    def pins(self) -> list[Pin]:
        """Every file that the lane pins."""
        sources = (pin for pins in self.sources.values() for pin in pins)
        return [*self.release.pins, *self.runtime, *sources]

    def sources_for(self, package: Pin) -> tuple[Pin, ...]:
        """Return the sources that are pinned for this version of a runtime package, if any."""
        pins = self.sources.get(package.name, ())
        return pins if pins and pins[0].version == package.version else ()

    def release_of(self, name: str) -> Release:
        """Return a runtime package's wheel, with any sources that are pinned for that version."""
        wheel = self.companion(name).pin
        if (pins := self.sources_for(wheel)) and not wheel.origin:
            return Release(wheel, pins[0], externals=pins[1:])
        return Release(wheel)

    def with_sources_of(self, release: Release) -> "Lane":
        """Pin the sources of a release, which is the lane's own or that of a runtime package."""
        name = release.wheel.name
        if name == self.release.wheel.name:
            return self._replace(release=self.release.with_sources_of(release))
        if not (release.sdist and (own := self.pin_of(name)) and own.version == release.version):
            return self
        return self._replace(sources={**self.sources, name: (release.sdist, *release.externals)})

    def companion(self, name: str) -> Companion:
        """Return a runtime package's pin, and the folder of its series."""
        name = package_name(name)
        if pin := self.pin_of(name):
            return Companion(pin, companion_folders(self.patches).get(name, self.patches / name))
        raise InputError(
            f"the runtime of {self.release} has no {name}. Remove its series, or add the package "
            f"with `enginekiln pin LANE LANE --with {name}`."
        )


def _read_sources(rows: Iterable[document.Fields]) -> dict[str, tuple[Pin, ...]]:
    sources: dict[str, tuple[Pin, ...]] = {}
    for row in rows:
        sources[row["package"]] = (*sources.get(row["package"], ()), Pin.from_fields(row))
    return sources


def _torch_build(torch: Path) -> str:
    """Return the text of the file in which a torch wheel says what it is built for."""
    with Wheel(torch) as wheel:
        return decode(bytes(wheel.read(_TORCH_BUILD))) if _TORCH_BUILD in wheel else ""


def _workspace_of(lock: Path) -> Path:
    folder = lock.parent.parent if lock.parent.name in PLATFORMS else lock.parent
    return folder.parent.parent


def later_path(first: Path, cpu: str) -> Path:
    """Return the path of a lane's lock for a further CPU, given that of its first lock."""
    return first.parent / cpu / first.name


def later_locks(first: Path) -> dict[str, Path]:
    """Return a lane's existing locks for further CPUs, by CPU."""
    return {cpu: path for cpu in PLATFORMS if (path := later_path(first, cpu)).is_file()}


def workspace_root() -> Path | None:
    """Return the nearest folder that holds lanes, from the working folder upwards."""
    here = Path.cwd()
    found = next((d for d in (here, *here.parents) if (d / LANES).is_dir()), None)
    return found and Path(os.path.relpath(found))


def lane_files() -> dict[str, Path]:
    """Return each lane's first lock by name. The workspace's lanes hide the built-in ones."""
    roots = filter(None, (project_folder(), workspace_root()))
    return {path.stem: path for root in roots for path in sorted((root / LANES).glob("*.json"))}


def all_locks() -> list[Lane]:
    """Read the locks of all lanes, for all CPUs."""
    return [lock for path in lane_files().values() for lock in Lane.read(path).locks()]
