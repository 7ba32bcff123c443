"""The steps that write a compile job for each source of a JIT module, and pack shared headers."""

import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES, jit_of
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import JOB, Job, job_name
from enginekiln.steps.native.includes import IncludeScanner
from enginekiln.steps.prebuilt.generators import (
    Command,
    Generated,
    generate,
    patched_members,
    unpack,
)
from enginekiln.wheels.archive import Member, write_archive, write_files

HEADERS = "headers.zip"
_TOOL_HEADERS = ("tvm_ffi/include/", "nvidia/cu13/include/")
_ADVICE = "Mend the patch that changes these files, or remove the module from 'modules'."


class Module(NamedTuple):
    """Where a prebuilt module goes, what it loads, and how its package recognizes it."""

    library: str  # Its path in the wheel.
    links: Sequence[str]  # The libraries that it loads.
    key: str  # What the package looks it up by, if it is in a separate wheel.
    sources: Mapping[str, str]  # The hashes of the package's files that decide its bytes.

    @classmethod
    def read(cls, path: Path) -> "Module":
        return cls(**json.loads(path.read_bytes()))


def module_file(library: str) -> str:
    """Name the file that holds a library's `Module`."""
    return f"{job_name(library)}.json"


def job_file(library: str, source: str) -> str:
    """Name the job that compiles one source of a library."""
    return f"{job_name(f'{library}/{source}')}.zip"


def pack_headers(
    *, wheels: Sequence[Path], overlay: Path | None = None, folders: Sequence[str] = (), out: Path
) -> None:
    """Pack the headers that go to every compile whole: the tools', and those in `folders`."""
    with patched_members(wheels, overlay, (*_TOOL_HEADERS, *folders)) as members:
        write_archive(out / HEADERS, (each._replace(name=f"site/{each.name}") for each in members))


def describe_modules(
    *,
    package: str,
    wheel: Path,
    overlay: Path | None = None,
    tools: Sequence[Path],
    names: Sequence[str],
    jobs: Sequence[str],
    only_for: Sequence[str],
    needed_by: Sequence[str],
    target: Target,
    out: Path,
) -> None:
    """Write the `Module` of each module, and a job for each of its sources.

    The modules get code for those of the target's architectures that are in `only_for`. `jobs` are
    the files that later steps expect. One whose source these architectures do not use is empty.
    Only a build for one of the architectures `needed_by` runs this step.
    """
    assert any(str(arch) in needed_by for arch in target.archs)
    target = target.on(*(arch for arch in target.archs if str(arch) in only_for))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        unpack(package=package, wheel=wheel, overlay=overlay, tools=tools, out=root)
        generation, tree = generate(package, root, names, target), _Tree(root)
        for name, module in generation.modules.items():
            is_expected = all(job_file(module.library, each) in jobs for each in module.commands)
            if module.fault or not is_expected:
                raise InputError(
                    f"cannot prebuild the module {name!r} for {format_archs(target.archs)}: "
                    f"{module.fault or 'it has other sources than for each architecture alone'}. "
                    "Build for one architecture at a time, or remove it from 'modules'."
                )
            _write_module(ENGINES[package], module, tree, out)
    for job in jobs:
        if not (out / job).exists():
            write_files(out / job, {JOB: Job("", "", []).render()})


class _Tree(Mapping[str, bytes]):
    """The files of the scratch folder, with its own path removed from their names and contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        found = (f"{folder}/{name}" for folder, _, names in os.walk(root) for name in names)
        self._names = {path.removeprefix(f"{root}/") for path in found}
        self._scanner = IncludeScanner(self)
        # The sources of one module share most of their headers.
        self.member = functools.cache(lambda name: Member.compress(name, self[name], level=1))

    def read_by(self, command: Command) -> list[str]:
        """List a source with the headers that it may include."""
        folders = re.findall(r"(?m)^(?:-I|-isystem\n)(.+)$", "\n".join(command.flags))
        forced = re.findall(r"(?m)^(?:-include|--pre-include)\n(.+)$", "\n".join(command.flags))
        return sorted(self._scanner.includes(command.source, [".", *folders], forced).files)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        return (self.root / name).read_bytes().replace(bytes(self.root) + b"/", b"")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _write_module(engine: Engine, module: Generated, tree: _Tree, out: Path) -> None:
    """Write a module's jobs, each with only the files that its source includes."""
    paths: set[str] = set()
    for source, command in module.commands.items():
        paths.update(read := tree.read_by(command))
        what = f"{Path(source).name} of the module {Path(module.library).stem}"
        job = Member.compress(JOB, Job(what, _ADVICE, [command]).render())
        write_archive(out / job_file(module.library, source), [*map(tree.member, read), job])
    if any(b"<stub " in tree[path] for path in paths if not path.startswith("site/")):
        raise InputError(f"generating {module.library} needs the whole runtime. {_ADVICE}")
    own, flag_sources = [], jit_of(engine.name).flag_sources
    if flag_sources:  # The package's Python decides the flags that its description leaves out.
        folder = f"site/{engine.package}/"
        paths.update(str(p.relative_to(tree.root)) for p in tree.root.glob(folder + flag_sources))
        own = sorted(path for path in paths if path.startswith(folder))
    hashes = {path.removeprefix("site/"): hashlib.sha256(tree[path]).hexdigest() for path in own}
    described = Module(module.library, module.links, module.key, hashes)
    (out / module_file(module.library)).write_text(json.dumps(described._asdict()))
