"""Turns modules' names into recipes: each one's commands, and only the sources that it reads."""

import hashlib
import json
import posixpath
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import warn
from enginekiln.base.text import decode
from enginekiln.engines import embedded, find_engine
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import format_archs
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import PLAN, SONAMES
from enginekiln.steps.native.includes import Scanner
from enginekiln.steps.overlay import Overlay
from enginekiln.steps.prebuilt.choice import Modules, file_stem, generators_of
from enginekiln.wheels.archive import Member, write_archive
from enginekiln.wheels.wheel import Wheel

HEADERS, INDEX = "headers.zip", "index.json"
# The tools' headers go to every compile whole, and nothing else of those tools is read.
_TOOL_HEADERS, _TOOLS = ("tvm_ffi/include/", "nvidia/cu13/include/"), ("tvm_ffi/", "nvidia/")
_ADVICE = "Mend the patch that changes these files, or take the module off the lane."
_NINJA = ".data/scripts/ninja"
# The compile steps write the object, and need no list of dependencies.
_WITH_VALUE, _DROPPED = ("-o", "-c", "-MF"), ("-MD", "-MMD", "--generate-dependencies-with-compile")


class Recipe(NamedTuple):
    library: str = ""  # Where it goes in the wheel; empty if the release has no such module.
    key: str = ""  # What a wheel of their own is asked for.
    sources: Mapping[str, str] = {}  # The hashes of the package's files that decide its bytes.


def read_index(path: Path) -> dict[str, Recipe]:
    return {name: Recipe(*fields) for name, fields in json.loads(path.read_bytes()).items()}


def write_recipes(
    package: Wheel, overlay: Overlay, tools: list[Path], modules: Modules, target: Target, out: Path
) -> None:
    """Fill `out` with a recipe for each module, the headers that they share, and an index."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        root, engine = Path(scratch).resolve(), find_engine(package.name.distribution)
        wheels = [package, *(stack.enter_context(Wheel(path)) for path in tools)]
        write_archive(out / HEADERS, _unpack(engine, wheels, overlay, root / "site"))
        answers = _ask(package.name.distribution, modules.names, target, root)
        tree, index = _Tree(root), {}
        for name, answer in answers.items():
            if "failed" in answer or ("absent" in answer and name in modules.listed):
                cause = answer.get("failed") or answer["absent"]
                raise InputError(
                    f"cannot prebuild the module {name!r} for {format_archs(target.archs)}: {cause}\n"
                    "Correct the lane's 'modules', or the patch that changes its generator."
                )
            if "absent" in answer:
                warn(f"{name} is not prebuilt: {answer['absent']}")
            index[name] = _write_recipe(engine, name, answer, tree, out / f"{file_stem(name)}.zip")
    (out / INDEX).write_text(json.dumps(index))


def _unpack(engine: Engine, wheels: list[Wheel], overlay: Overlay, site: Path) -> Iterator[Member]:
    """Write the patched files that generators may read, and yield the shared headers."""
    generators, own = generators_of(engine.name), f"{engine.package}/"
    read = tuple(own + part for part in generators.read)
    members = {name: wheel.member(name) for wheel in wheels for name in wheel.names}
    changes = {name: file and file.member for name, file in overlay.files.items()}
    for name, member in sorted((members | changes).items()):
        if member and name.startswith(_TOOL_HEADERS + generators.shared_headers):
            yield member._replace(name=f"site/{name}")
        elif (
            member
            and not name.endswith(".so")
            and (name.startswith(read) or not name.startswith((own, *_TOOLS)))
        ):
            path = site / ("ninja.program" if name.endswith(_NINJA) else name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(member.unpacked())
    (site / "ninja.program").chmod(0o755)
    if generators.wheel:
        (site / f"{generators.wheel}.py").write_bytes(embedded.path(generators.lookup).read_bytes())


def _ask(package: str, names: list[str], target: Target, root: Path) -> dict[str, dict[str, str]]:
    guest = embedded.path("guest")
    capabilities = ",".join(f"{arch.major}{arch.minor}" for arch in target.archs)
    assert target.toolchain
    command: list[str | Path] = [
        Path(sys.executable).absolute(),
        "-sSBP",
        guest,
        package,
        capabilities,
        target.toolchain.cuda,
        *names,
    ]
    variables = {"PATH": "/nonexistent", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, check=False)
    if done.returncode:
        said = decode(done.stderr).strip().rpartition("\n")[2].replace(f"{root}/site/", "")
        raise InputError(f"cannot read {package}'s modules: {said}. Mend the patch that breaks it.")
    answers: dict[str, dict[str, str]] = json.loads((root / "answer.json").read_bytes())
    return answers


class _Tree(Mapping[str, bytes]):
    """The scratch folder's files, with no word of where that folder is."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.scanner = Scanner(self)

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


def _write_recipe(
    engine: Engine, name: str, answer: dict[str, str], tree: _Tree, out: Path
) -> Recipe:
    units, libraries = _steps(name, Path(answer["ninja"]), tree) if "ninja" in answer else ([], [])
    paths: set[str] = set()
    for source, flags in units:
        folders = re.findall(r"(?m)^(?:-I|-isystem\n)(.+)$", "\n".join(flags))
        paths |= tree.scanner.closure(source, [".", *folders]).files
    files = {path: tree[path] for path in sorted(paths)}
    described = {"name": f"the module {name}", "advice": _ADVICE}
    files[PLAN] = json.dumps(described | {"units": units, "libraries": libraries}).encode()
    if any(b"<stand-in " in data for data in files.values()):
        raise InputError(
            f"generating the module {name!r} needs the whole runtime. Take it off the lane."
        )
    write_archive(out, (Member.compress(path, data, level=1) for path, data in files.items()))
    own, deciding = [], generators_of(engine.name).deciding
    if deciding:  # The package's Python decides the flags that its description leaves out.
        folder = f"site/{engine.package}/"
        paths.update(tree.relative(str(path)) for path in tree.root.glob(folder + deciding))
        own = sorted(path for path in paths if path.startswith(folder))
    hashes = {path.removeprefix("site/"): hashlib.sha256(tree[path]).hexdigest() for path in own}
    return Recipe(answer.get("library", ""), answer.get("key", ""), hashes)


def _steps(
    name: str, build_file: Path, tree: _Tree
) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """Each source with its flags, and the libraries to link."""
    command: list[str | Path] = [
        tree.root / "site/ninja.program",
        "-C",
        build_file.parent,
        "-t",
        "compdb",
    ]
    units, libraries = [], []
    for step in json.loads(subprocess.run(command, capture_output=True, check=True).stdout):
        program, *words = shlex.split(tree.relative(step["command"]))
        if step["output"].endswith(".o"):
            source = posixpath.normpath(
                tree.relative(posixpath.join(build_file.parent, step["file"]))
            )
            units.append((source, list(_flags(words))))
            continue
        # tvm_ffi loads its library for all to use.
        libraries = [word[2:] for word in words if word[:2] == "-l" and word != "-ltvm_ffi"]
        foreign = sorted(set(libraries) - SONAMES.keys())
        if foreign or "nvcc" in program or not step["output"].endswith(".so"):
            need = f"lib{foreign[0]}" if foreign else "a link step of its own"
            raise InputError(
                f"the module {name!r} needs {need}, so it cannot be prebuilt. Take it off the "
                "lane, and FlashInfer compiles it at first use."
            )
    return units, list(dict.fromkeys(libraries))


def _flags(words: list[str]) -> Iterator[str]:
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
