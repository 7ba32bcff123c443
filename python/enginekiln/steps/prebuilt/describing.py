"""The step that asks a package how it would compile its JIT modules, and writes a job for each."""

import hashlib
import json
import posixpath
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode
from enginekiln.engines import embedded, engine_of, jit_of
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import JOB, SONAMES, Job, job_name
from enginekiln.steps.native.includes import IncludeScanner
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.archive import Archive, Member, write_archive, write_files
from enginekiln.wheels.wheel import Wheel

HEADERS, INDEX = "headers.zip", "index.json"
# The tools' headers go to every compile whole, and nothing else of those tools is read.
_TOOL_HEADERS, _TOOLS = ("tvm_ffi/include/", "nvidia/cu13/include/"), ("tvm_ffi/", "nvidia/")
_ADVICE = "Mend the patch that changes these files, or take the module off the lane."
_NINJA = ".data/scripts/ninja"
# The compile steps write the object, and need no list of dependencies.
_WITH_VALUE, _DROPPED = ("-o", "-c", "-MF"), ("-MD", "-MMD", "--generate-dependencies-with-compile")


class Module(NamedTuple):
    """Where a prebuilt module goes, and how its package recognizes it."""

    library: str = ""  # Its path in the wheel; empty if the release has no such module.
    key: str = ""  # What the package looks it up by, if it is in a separate wheel.
    sources: Mapping[str, str] = {}  # The hashes of the package's files that decide its bytes.


def read_index(path: Path) -> dict[str, Module]:
    """Read the modules that `describe_modules` listed, by name."""
    return {name: Module(**fields) for name, fields in json.loads(path.read_bytes()).items()}


def describe_modules(
    *,
    wheel: Path,
    overlay: Path,
    tools: Sequence[Path],
    names: Sequence[str],
    required: Sequence[str] = (),
    target: Target,
    out: Path,
) -> None:
    """Write a compile job for each module, the headers that they share, and an index.

    A module that the release does not have gets an empty job, unless it is `required`.
    """
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        wheels = [stack.enter_context(Wheel(path)) for path in (wheel, *tools)]
        root, engine = Path(scratch).resolve(), engine_of(wheels[0])
        patched = Overlay.read(stack.enter_context(Archive(overlay)))
        write_archive(out / HEADERS, _unpack(engine, wheels, patched, root / "site"))
        tree, index = _Tree(root), {}
        for name, answer in _ask(engine, names, target, root).items():
            if "failed" in answer or ("absent" in answer and name in required):
                cause, archs = answer.get("failed") or answer["absent"], format_archs(target.archs)
                raise InputError(
                    f"cannot prebuild the module {name!r} for {archs}: {cause}\n"
                    "Correct the lane's 'modules', or the patch that changes its generator."
                )
            if "absent" in answer:
                warn(f"{name} is not prebuilt: {answer['absent']}")
            module = _write_job(engine, name, answer, tree, out / f"{job_name(name)}.zip")
            index[name] = module._asdict()
    (out / INDEX).write_text(json.dumps(index))


def _unpack(engine: Engine, wheels: list[Wheel], overlay: Overlay, site: Path) -> Iterator[Member]:
    """Write the patched files that generators may read, and yield the shared headers."""
    jit, own = jit_of(engine.name), f"{engine.package}/"
    read = tuple(own + part for part in jit.read)
    members = {name: wheel.member(name) for wheel in wheels for name in wheel.names}
    changes = {name: file and file.member for name, file in overlay.files.items()}
    for name, member in sorted((members | changes).items()):
        is_read = name.startswith(read) or not name.startswith((own, *_TOOLS))
        if member and name.startswith(_TOOL_HEADERS + jit.shared_headers):
            yield member._replace(name=f"site/{name}")
        elif member and is_read and not name.endswith(".so"):
            path = site / ("ninja.program" if name.endswith(_NINJA) else name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(member.unpacked())
    (site / "ninja.program").chmod(0o755)
    if jit.wheel:
        (site / f"{jit.wheel}.py").write_bytes(embedded.path(jit.lookup).read_bytes())


def _ask(
    engine: Engine, names: Sequence[str], target: Target, root: Path
) -> dict[str, dict[str, str]]:
    """Run the package's own generators in a child process, and return each answer."""
    capabilities = ",".join(f"{arch.major}{arch.minor}" for arch in target.archs)
    assert target.toolchain
    python = [str(Path(sys.executable).absolute()), "-sSBP", str(embedded.path("describe_modules"))]
    arguments = [jit_of(engine.name).describer, capabilities, target.toolchain.cuda, *names]
    variables = {"PATH": "/nonexistent", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    done = processes.run([*python, *arguments], cwd=root, env=variables)
    if done.returncode:
        said = decode(done.stderr).strip().rpartition("\n")[2].replace(f"{root}/site/", "")
        raise InputError(
            f"cannot read {engine.name}'s modules: {said}. Mend the patch that breaks it."
        )
    answers: dict[str, dict[str, str]] = json.loads((root / "answer.json").read_bytes())
    return answers


class _Tree(Mapping[str, bytes]):
    """The files of the scratch folder, with its own path removed from their names and contents."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.scanner = IncludeScanner(self)

    def relative(self, text: str) -> str:
        return text.replace(f"{self.root}/", "")

    def __getitem__(self, name: str) -> bytes:
        if name.startswith(("/", "../")) or not (self.root / name).is_file():
            raise KeyError(name)
        return (self.root / name).read_bytes().replace(bytes(self.root) + b"/", b"")

    def __iter__(self) -> Iterator[str]:
        return (self.relative(str(path)) for path in self.root.rglob("*") if path.is_file())

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _write_job(engine: Engine, name: str, answer: dict[str, str], tree: _Tree, out: Path) -> Module:
    """Write a module's job, with only the sources that it includes, and return its index entry."""
    ninja = answer.get("ninja")
    commands, libraries = _commands(name, Path(ninja), tree) if ninja else ([], [])
    paths: set[str] = set()
    for source, flags in commands:
        folders = re.findall(r"(?m)^(?:-I|-isystem\n)(.+)$", "\n".join(flags))
        paths |= tree.scanner.includes(source, [".", *folders]).files
    files = {path: tree[path] for path in sorted(paths)}
    files[JOB] = Job(f"the module {name}", _ADVICE, commands, libraries).render()
    if any(b"<stub " in data for data in files.values()):
        raise InputError(
            f"generating the module {name!r} needs the whole runtime. Take it off the lane."
        )
    write_files(out, files)
    own, flag_sources = [], jit_of(engine.name).flag_sources
    if flag_sources:  # The package's Python decides the flags that its description leaves out.
        folder = f"site/{engine.package}/"
        paths.update(tree.relative(str(path)) for path in tree.root.glob(folder + flag_sources))
        own = sorted(path for path in paths if path.startswith(folder))
    hashes = {path.removeprefix("site/"): hashlib.sha256(tree[path]).hexdigest() for path in own}
    return Module(answer.get("library", ""), answer.get("key", ""), hashes)


def _commands(
    name: str, build_file: Path, tree: _Tree
) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """Read a ninja file, and return each source with its flags, and the libraries to link."""
    command = [str(tree.root / "site/ninja.program"), "-C", str(build_file.parent), "-t", "compdb"]
    commands, libraries = [], []
    for entry in json.loads(subprocess.run(command, capture_output=True, check=True).stdout):
        program, *words = shlex.split(tree.relative(entry["command"]))
        if entry["output"].endswith(".o"):
            source = tree.relative(posixpath.join(build_file.parent, entry["file"]))
            commands.append((posixpath.normpath(source), list(_flags(words))))
            continue
        # tvm_ffi loads its library for all to use.
        libraries = [word[2:] for word in words if word[:2] == "-l" and word != "-ltvm_ffi"]
        foreign = sorted(set(libraries) - SONAMES.keys())
        if foreign or "nvcc" in program or not entry["output"].endswith(".so"):
            need = f"lib{foreign[0]}" if foreign else "a link step of its own"
            raise InputError(
                f"the module {name!r} needs {need}, so it cannot be prebuilt. Take it off the "
                "lane, and FlashInfer compiles it at first use."
            )
    return commands, list(dict.fromkeys(libraries))


def _flags(words: list[str]) -> Iterator[str]:
    """Drop the flags that name outputs, or paths of this machine."""
    rest = iter(words)
    for word in rest:
        if word in _WITH_VALUE:
            next(rest)
        elif word == "-isystem":
            # The one absolute path is that of the running Python's headers, which no module uses.
            folder = next(rest)
            yield from () if folder.startswith("/") else (word, folder)
        elif word not in _DROPPED:
            yield word
