"""A lane: one engine release, its exact runtime, and where its patches are.

It has one series, and a lock for each CPU. `NAME.json` is its first lock, and each later one is
`CPU/NAME.json`. A `Lane` is the lane as one of them has it.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import document, transaction
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import project_folder
from enginekiln.base.host import DEFAULT_CPU
from enginekiln.engines import engine_named, find_engine
from enginekiln.fetch.pin import Pin
from enginekiln.lanes.platforms import PLATFORMS, installs_on
from enginekiln.lanes.target import Target

LANES = Path("third_party/lanes")
CUDA_RUNTIME = "nvidia-cuda-runtime"


class Release(NamedTuple):
    wheel: Pin
    sdist: Pin | None = None

    @classmethod
    def from_fields(cls, fields: document.Fields) -> "Release":
        sdist = fields.get("sdist")
        return cls(Pin.from_fields(fields["wheel"]), Pin.from_fields(sdist) if sdist else None)

    def fields(self) -> dict[str, object]:
        return {"wheel": self.wheel.fields(), "sdist": self.sdist and self.sdist.fields()}

    def __str__(self) -> str:
        return f"{self.wheel.name} {self.wheel.version}"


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

    @classmethod
    def from_fields(cls, path: Path, fields: document.Fields) -> "Lane":
        runtime = tuple(map(Pin.from_fields, fields["runtime"]))
        pruned = tuple(fields["pruned"])
        if unknown := set(pruned) - {pin.name for pin in runtime}:
            raise ValueError(f"{min(unknown)} is in 'pruned' but not in 'runtime'")
        release, extras = Release.from_fields(fields), dict(fields.get("extras", {}))
        replaced = tuple(Replacement(**item) for item in fields.get("replaced", []))
        locked = {pin[:2] for pin in runtime}
        if stray := [item for item in replaced if (item.name, item.version) not in locked]:
            raise ValueError(f"'replaced' has a {stray[0].name} that 'runtime' lacks")
        modules = fields.get("modules", [])
        if not isinstance(modules, list) or not all(isinstance(name, str) for name in modules):
            raise ValueError("'modules' is not a list of names")
        chosen = tuple(modules), dict(fields.get("constraints", {})), fields.get("cpu", DEFAULT_CPU)
        return cls(path, release, fields["python"], pruned, runtime, extras, replaced, *chosen)

    @classmethod
    def read(cls, path: Path) -> "Lane":
        transaction.settle(path.parent)
        return document.parse(path.read_bytes(), str(path), partial(cls.from_fields, path))

    def fields(self) -> dict[str, object]:
        return self.release.fields() | {
            "python": self.python,
            **({"cpu": self.cpu} if self.cpu != DEFAULT_CPU else {}),
            "pruned": self.pruned,
            "extras": self.extras,
            **({"replaced": [item._asdict() for item in self.replaced]} if self.replaced else {}),
            **({"constraints": self.constraints} if self.constraints else {}),
            **({"modules": self.modules} if self.modules else {}),
            "runtime": [pin.fields() for pin in self.runtime],
        }

    def render(self) -> bytes:
        return document.render(self.fields())

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def target(self) -> Target:
        runtime = self.pin_of(CUDA_RUNTIME)
        cuda = ".".join(runtime.version.split(".")[:2]) if runtime else ""
        return Target(self.cpu, self.python, cuda)

    @property
    def root(self) -> Path:
        return self.first_path.parents[len(LANES.parts)]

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
        wheel = self.release.wheel
        return f"enginekiln pin {self.name} {wheel.name}=={wheel.version} --cpu {cpu}"

    def require_one_cpu(self) -> None:
        for pin in (self.release.wheel, *self.runtime):
            if not installs_on(pin.file, self.cpu):
                raise InputError(
                    f"{pin.file} does not install on {self.target}, which {self.path} is for. "
                    f"Lock it with `{self.pin_command(self.cpu)}`, or name another --cpu."
                )

    def pin_of(self, name: str) -> Pin | None:
        return next((pin for pin in self.runtime if pin.name == name), None)

    def companion(self, name: str) -> tuple[Pin, Path]:
        """Its pin, and the folder of its series."""
        name = find_engine(name).name
        if pin := self.pin_of(name):
            return pin, companion_folders(self.patches).get(name, self.patches / name)
        raise InputError(f"the runtime of {self.release} has no {name}. Remove its series.")


def later_path(first: Path, cpu: str) -> Path:
    return first.parent / cpu / first.name


def later_locks(first: Path) -> dict[str, Path]:
    """The files that exist, by CPU."""
    return {cpu: path for cpu in PLATFORMS if (path := later_path(first, cpu)).is_file()}


def companion_folders(series: Path) -> dict[str, Path]:
    """A series' subfolders that are named after an engine, by that engine's full name."""
    folders = (path for path in sorted(series.glob("*")) if path.is_dir())
    return {engine.name: path for path in folders if (engine := engine_named(path.name))}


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
