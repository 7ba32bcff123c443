"""A lane: one engine release, its exact runtime, and where its patches are.

It has one series, and a lock for each CPU. `NAME.json` is its first lock, and each later one is
`CPU/NAME.json`. A `Lane` is the lane as one of them has it.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document, transaction
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import project_folder
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.engines import package_name
from enginekiln.fetch.origins import anchored, unanchored
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.platforms import PLATFORMS, installs_on
from enginekiln.lanes.target import Target
from enginekiln.patches.series import companion_folders
from enginekiln.wheels.manifest import Packages

LANES = Path("third_party/lanes")
CUDA_RUNTIME = "nvidia-cuda-runtime"
# Until CUDA 13, a package's name had its major version. Where a lock has two, torch's is the older.
CUDA_RUNTIMES = (f"{CUDA_RUNTIME}-cu11", f"{CUDA_RUNTIME}-cu12", CUDA_RUNTIME)


class Release(NamedTuple):
    wheel: Pin
    sdist: Pin | None = None  # What the wheel was built from.
    source: Pin | None = None  # A source tree, whose Python takes the place of the wheel's.

    @classmethod
    def from_fields(cls, fields: document.Fields) -> "Release":
        others = (fields.get("sdist"), fields.get("source"))
        if others[1] and not others[0]:
            raise KeyError("sdist")
        return cls(Pin.from_fields(fields["wheel"]), *(p and Pin.from_fields(p) for p in others))

    def fields(self) -> dict[str, object]:
        source = {"source": self.source.fields()} if self.source else {}
        return {"wheel": self.wheel.fields(), "sdist": self.sdist and self.sdist.fields(), **source}

    def moved(self, move: Callable[[Pin], Pin]) -> "Release":
        return Release(move(self.wheel), *(pin and move(pin) for pin in self[1:]))

    @property
    def version(self) -> str:
        return (self.source or self.wheel).version

    @property
    def hashes(self) -> list[str]:
        """They tell one release from another, wherever its files came from."""
        return [pin.sha256 for pin in self if pin]

    @property
    def is_on_an_index(self) -> bool:
        return not (self.source or self.wheel.origin)

    def __str__(self) -> str:
        return f"{self.wheel.name} {self.version}"


class Replacement(NamedTuple):
    """A requirement of the engine that the lane meets with another version."""

    name: str
    upstream_version: str
    version: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Lane(NamedTuple):
    path: Path
    release: Release
    python: str
    pruned: tuple[str, ...]  # Runtime packages that are pruned like the engine.
    runtime: tuple[Pin, ...]
    extras: dict[str, list[str]]  # Those of each runtime package that others ask for.
    replaced: tuple[Replacement, ...] = ()
    modules: tuple[str, ...] = ()  # To prebuild, beyond those that the engine loads by default.
    constraints: Mapping[str, str] = {}  # What the user asks of this release's lock, and why.
    cpu: str = DEFAULT_CPU
    indexes: tuple[str, ...] = ()  # Searched before the user's own.
    # What the user asks for in the runtime: a requirement, the name of a pinned wheel, or nothing.
    packages: Mapping[str, str | None] = {}
    loosened: tuple[str, ...] = ()  # The runtime's packages whose own requirements clash with that.

    @classmethod
    def from_fields(cls, path: Path, fields: document.Fields) -> "Lane":
        anchor = partial(anchored, workspace=_workspace_of(path))
        runtime = tuple(anchor(Pin.from_fields(pin)) for pin in fields["runtime"])
        pruned, loosened = tuple(fields["pruned"]), tuple(fields.get("loosened", ()))
        packages = dict(fields.get("packages", {}))
        asked = [name for name, text in packages.items() if text]
        for key, names in {"pruned": pruned, "loosened": loosened, "packages": asked}.items():
            if unknown := set(names) - {pin.name for pin in runtime}:
                raise ValueError(f"{min(unknown)} is in {key!r} but not in 'runtime'")
        release, extras = Release.from_fields(fields).moved(anchor), dict(fields.get("extras", {}))
        replaced = tuple(Replacement(**item) for item in fields.get("replaced", []))
        locked = {pin[:2] for pin in runtime}
        if stray := [item for item in replaced if (item.name, item.version) not in locked]:
            raise ValueError(f"'replaced' has a {stray[0].name} that 'runtime' lacks")
        modules = fields.get("modules", [])
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise ValueError("'modules' is not a list of names")
        chosen = tuple(modules), dict(fields.get("constraints", {})), fields.get("cpu", DEFAULT_CPU)
        lane = cls(path, release, fields["python"], pruned, runtime, extras, replaced, *chosen)
        indexes = tuple(fields.get("indexes", ()))
        return lane._replace(indexes=indexes, packages=packages, loosened=loosened)

    @classmethod
    def read(cls, path: Path) -> "Lane":
        transaction.settle(path.parent)
        return document.parse(path.read_bytes(), str(path), partial(cls.from_fields, path))

    def fields(self) -> dict[str, object]:
        stored = partial(unanchored, workspace=self.root)
        return self.release.moved(stored).fields() | {
            "python": self.python,
            **({"cpu": self.cpu} if self.cpu != DEFAULT_CPU else {}),
            "pruned": self.pruned,
            "extras": self.extras,
            **({"replaced": [item._asdict() for item in self.replaced]} if self.replaced else {}),
            **({"constraints": self.constraints} if self.constraints else {}),
            **({"modules": self.modules} if self.modules else {}),
            **({"indexes": self.indexes} if self.indexes else {}),
            **({"packages": self.packages} if self.packages else {}),
            **({"loosened": self.loosened} if self.loosened else {}),
            "runtime": [stored(pin).fields() for pin in self.runtime],
        }

    def render(self) -> bytes:
        return document.render(self.fields())

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def target(self) -> Target:
        runtime = next(filter(None, map(self.pin_of, CUDA_RUNTIMES)), None)
        cuda = ".".join(runtime.version.split(".")[:2]) if runtime else ""
        return Target(self.cpu, self.python, cuda)

    @property
    def root(self) -> Path:
        return _workspace_of(self.path)

    @property
    def first_path(self) -> Path:
        folder = self.path.parent
        return folder.with_name(self.path.name) if folder.name in PLATFORMS else self.path

    @property
    def patches(self) -> Path:
        return self.root / "patches" / self.name

    @property
    def patched_companions(self) -> list[str]:
        return list(companion_folders(self.patches))

    def locks(self) -> list["Lane"]:
        """That of each CPU, from the first on."""
        paths = [self.first_path, *later_locks(self.first_path).values()]
        return [self if path == self.path else Lane.read(path) for path in paths]

    def lock_for(self, cpu: str) -> "Lane | None":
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
        wheel, is_usual = self.release.wheel, self.release.is_on_an_index and not self.indexes
        spec = f"{wheel.name}=={wheel.version}" if is_usual else self.name
        return f"enginekiln pin {self.name} {spec} --cpu {cpu}"

    def require_one_cpu(self) -> None:
        for pin in (self.release.wheel, *self.runtime):
            if not installs_on(pin.file, self.cpu):
                raise InputError(
                    f"{pin.file} does not install on {self.target}, which {self.path} is for. "
                    f"Lock it with `{self.pin_command(self.cpu)}`, or name another --cpu."
                )

    def pin_of(self, name: str) -> Pin | None:
        return next((pin for pin in self.runtime if pin.name == name), None)

    def packages_for(self, name: str) -> Packages:
        """The user's choices as they are locked, if this package's wheel must ask for them."""
        if name not in (self.release.wheel.name, *self.loosened):
            return {}
        return {name: (pin := self.pin_of(name)) and pin.version for name in self.packages}

    def companion(self, name: str) -> tuple[Pin, Path]:
        """Its pin, and the folder of its series."""
        name = package_name(name)
        if pin := self.pin_of(name):
            return pin, companion_folders(self.patches).get(name, self.patches / name)
        raise InputError(
            f"the runtime of {self.release} has no {name}. Remove its series, or add the package "
            f"with `enginekiln pin LANE LANE --with {name}`."
        )


def _workspace_of(lock: Path) -> Path:
    folder = lock.parent.parent if lock.parent.name in PLATFORMS else lock.parent
    return folder.parent.parent


def later_path(first: Path, cpu: str) -> Path:
    return first.parent / cpu / first.name


def later_locks(first: Path) -> dict[str, Path]:
    """The files that exist, by CPU."""
    return {cpu: path for cpu in PLATFORMS if (path := later_path(first, cpu)).is_file()}


def workspace_root() -> Path | None:
    """The nearest folder, from the working one upwards, that defines lanes."""
    here = Path.cwd()
    found = next((d for d in (here, *here.parents) if (d / LANES).is_dir()), None)
    return found and Path(os.path.relpath(found))


def lane_files() -> dict[str, Path]:
    """The built-in lanes, overridden by the workspace's."""
    roots = filter(None, (project_folder(), workspace_root()))
    return {path.stem: path for root in roots for path in sorted((root / LANES).glob("*.json"))}


def all_locks() -> list[Lane]:
    return [lock for path in lane_files().values() for lock in Lane.read(path).locks()]


def find_lane(name: str) -> Lane:
    files = lane_files()
    if name not in files:
        raise UsageError(
            f"unknown lane {name!r}. Choose one of: {' '.join(files)}, "
            "or name a release, such as vllm==0.28.0"
        )
    return Lane.read(files[name])
