"""Runs a package's own generators in a scratch folder, and reads the commands that they give."""

import json
import posixpath
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from enginekiln.base import processes
from enginekiln.base.errors import InputError
from enginekiln.base.text import decode
from enginekiln.engines import ENGINES, embedded, jit_of
from enginekiln.engines.engine import Engine
from enginekiln.gpu.arch import Archs
from enginekiln.gpu.nvidia.fatbin import chosen_target
from enginekiln.lanes.target import Target
from enginekiln.steps.compiler import SONAMES
from enginekiln.steps.overlay import Overlay
from enginekiln.wheels.archive import Archive, Member
from enginekiln.wheels.wheel import Wheel

_NINJA = ".data/scripts/ninja"
# The compile steps write the object, and need no list of dependencies.
_WITH_VALUE, _DROPPED = ("-o", "-c", "-MF"), ("-MD", "-MMD", "--generate-dependencies-with-compile")
_GPU_CODE = re.compile(r"-gencode=arch=\w+,code=(\w+)")
# FlashInfer names its working folder after its version and the architectures.
_WORKING_FOLDER = re.compile(r"^\.cache/flashinfer/[^/]+/[^/]+/")


class Command(NamedTuple):
    source: str  # Relative to the scratch folder.
    flags: list[str]


class Generated(NamedTuple):
    """What a generator says about one module."""

    library: str = ""  # Its path in the wheel.
    key: str = ""  # What the package looks it up by, if it is in a separate wheel.
    commands: Mapping[str, Command] = {}  # By a name of the source that no architecture changes.
    links: Sequence[str] = ()  # The libraries that it loads.
    fault: str = ""  # Why it cannot be prebuilt. If this is set, the fields above are not.
    is_unknown: bool = False  # Whether the fault is that the release has no such module.


class Generation(NamedTuple):
    """One run of a package's generators."""

    modules: dict[str, Generated]
    read: list[str]  # The files of `site` that the generators opened.


class _UnbuildableError(Exception):
    """A module's commands ask for something that our compile and link steps do not do."""


@contextmanager
def patched_members(
    wheels: Sequence[Path], overlay: Path | None, wanted: tuple[str, ...]
) -> Iterator[list[Member]]:
    """Yield the files of wheels that start with one of the `wanted` paths, with patches applied."""
    with ExitStack() as stack:
        members: dict[str, Member | None] = {}
        for wheel in (stack.enter_context(Wheel(path)) for path in wheels):
            members |= {name: wheel.member(name) for name in wheel.names if name.startswith(wanted)}
        changed = Overlay.read(stack.enter_context(Archive(overlay))).files if overlay else {}
        members |= {name: file and file.member for name, file in changed.items()}
        yield [each for name, each in sorted(members.items()) if each and name.startswith(wanted)]


def unpack(
    *, package: str, wheel: Path, overlay: Path | None = None, tools: Sequence[Path], out: Path
) -> None:
    """Write the files that a package's generators may read, and their tools, into `out/site`."""
    engine, jit, site = ENGINES[package], jit_of(package), out / "site"
    with (
        patched_members([wheel], overlay, engine.generator_paths) as own,
        patched_members(tools, None, ("",)) as others,
    ):
        files = {
            "ninja.program" if member.name.endswith(_NINJA) else member.name: member
            for member in (*own, *others)
            if not (member.name.startswith(jit.shared_headers) or member.name.endswith(".so"))
        }
        for folder in set(map(posixpath.dirname, files)):
            (site / folder).mkdir(parents=True, exist_ok=True)
        for name, member in files.items():
            (site / name).write_bytes(member.unpacked())
    (site / "ninja.program").chmod(0o755)
    if jit.wheel:
        (site / f"{jit.wheel}.py").write_bytes(embedded.path(jit.lookup).read_bytes())


def generate(package: str, root: Path, names: Sequence[str], target: Target) -> Generation:
    """Describe modules in the folder that `unpack` filled. Their generated sources go there too."""
    _ask(ENGINES[package], names, target, root)
    answer = json.loads((root / "answer.json").read_bytes())
    modules = {name: _read(answer["modules"][name], root, target.archs) for name in names}
    return Generation(modules, answer["read"])


def _ask(engine: Engine, names: Sequence[str], target: Target, root: Path) -> None:
    """Run the generators in a child process, which writes their answers into a file."""
    capabilities = ",".join(f"{arch.major}{arch.minor}" for arch in target.archs)
    assert target.toolchain
    (root / "request.json").write_text(json.dumps(list(names)))
    python = [str(Path(sys.executable).absolute()), "-sSBP", str(embedded.path("describe_modules"))]
    arguments = [jit_of(engine.name).describer, capabilities, target.toolchain.cuda]
    variables = {"PATH": "/nonexistent", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    done = processes.run([*python, *arguments], cwd=root, env=variables)
    if done.returncode:
        said = decode(done.stderr).strip().rpartition("\n")[2].replace(f"{root}/site/", "")
        raise InputError(
            f"cannot read {engine.name}'s modules: {said}. Mend the patch that breaks it."
        )


def _read(answer: dict[str, str], root: Path, archs: Archs) -> Generated:
    """Turn the child's answer about one module into its commands, or into a fault."""
    if "ninja" not in answer:
        fault = answer.get("absent") or answer["failed"]
        return Generated(fault=fault.replace(f"{root}/", ""), is_unknown="absent" in answer)
    try:
        commands, links = _commands(Path(answer["ninja"]), root, archs)
    except _UnbuildableError as error:
        return Generated(fault=str(error))
    return Generated(answer["library"], answer.get("key", ""), commands, links)


def _commands(build_file: Path, root: Path, archs: Archs) -> tuple[dict[str, Command], list[str]]:
    """Read a ninja file, and return each source's command and the libraries to link."""
    ninja = [str(root / "site/ninja.program"), "-C", str(build_file.parent), "-t", "compdb"]
    if (done := subprocess.run(ninja, capture_output=True, check=False)).returncode:
        raise _UnbuildableError(decode(done.stderr).strip().replace(f"{root}/", ""))
    commands, links = {}, []
    for entry in filter(lambda entry: entry["command"], json.loads(done.stdout)):
        program, *words = shlex.split(entry["command"].replace(f"{root}/", ""))
        path = Path(posixpath.normpath(build_file.parent / entry["file"]))
        if entry["output"].endswith(".o") and path.suffix in (".cu", ".cpp", ".cc"):
            if not (path.is_relative_to(root) and path.is_file()):
                raise _UnbuildableError(f"the release lacks its source {path.name}")
            # A generated source has its settings in headers beside it.
            beside = () if path.is_relative_to(root / "site") else path.parent.glob("*.inc")
            texts = (entry["command"].encode(), *map(Path.read_bytes, (path, *beside)))
            if any(b"<stub " in text for text in texts):
                raise _UnbuildableError("its generator needs the whole runtime")
            source = str(path.relative_to(root))
            flags = _for_gpus(list(_flags(words)), archs)
            commands[_WORKING_FOLDER.sub("", source)] = Command(source, flags)
        elif entry["output"].endswith(".so") and "nvcc" not in program:
            # tvm_ffi loads its library for all to use.
            links = [word[2:] for word in words if word[:2] == "-l" and word != "-ltvm_ffi"]
        else:
            raise _UnbuildableError("it needs device linking, or another build step of its own")
    if foreign := sorted(set(links) - SONAMES.keys()):
        raise _UnbuildableError(f"it needs lib{foreign[0]}")
    # Some generators list a folder, whose order differs between file systems.
    return dict(sorted(commands.items())), [SONAMES[name] for name in dict.fromkeys(links)]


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
        elif word == "-gencode":
            yield f"{word}={next(rest)}"
        elif word not in _DROPPED:
            yield word


def _for_gpus(flags: list[str], archs: Archs) -> list[str]:
    """Drop the flags that ask for code which none of the architectures can run."""
    codes = {flag: match[1] for flag in flags if (match := _GPU_CODE.fullmatch(flag))}
    foreign = [f for f, code in codes.items() if not any(chosen_target([code], a) for a in archs)]
    if foreign and len(foreign) == len(codes):
        raise _UnbuildableError(f"it has code only for {' and '.join(codes.values())}")
    return [flag for flag in flags if flag not in foreign]
