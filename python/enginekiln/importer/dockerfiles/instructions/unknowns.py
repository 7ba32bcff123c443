"""Finds what a RUN has asked for that only its real image could answer.

That is the base's variables, files and programs, the network, and packages that are only stubs. The
evidence is the step's trace, the log of the sandbox's own programs, and the parsed shell code.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath

from enginekiln.engines.engine import Role
from enginekiln.importer.dockerfiles.base_image import UNKNOWN_FOLDER
from enginekiln.importer.dockerfiles.instructions.code import Code
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.unknown_effect import Unknown, needs_network, unknown_variable
from enginekiln.importer.scripts import sandbox
from enginekiln.importer.scripts.container import Result
from enginekiln.importer.scripts.layouts import RUN_FOLDER
from enginekiln.importer.scripts.running import unknown_values
from enginekiln.importer.scripts.trace import Access, Use

# This machine's programs that work on the files they are given, and so do the same in any image.
_PORTABLE = re.compile(
    r"(ba|da)?sh|python[\d.]*|perl|[gm]?awk|sed|ed|[ef]?grep|find|xargs|git.*|patch|diff|cmp|tar"
    r"|(un)?(g|b)?zip2?|gunzip|zcat|xz|rsync|cat|tac|cp|mv|rm|rmdir|ln|ls|mkdir|mktemp|touch|chmod"
    r"|install|head|tail|cut|tr|sort|uniq|comm|join|paste|wc|nl|od|dd|tee|echo|printf|seq|expr"
    r"|test|\[|true|false|yes|env|which.*|basename|dirname|realpath|readlink|pwd|stat|du|date"
    r"|sleep|sync|timeout|truncate|unlink|base64|(sha\d+|md5)sum|uname"
)
_PROGRAM = re.compile(r".*/s?bin/[^/]+")
# No image keeps anything here that a step could depend on.
SCRATCH = re.compile(
    rf"(?!{UNKNOWN_FOLDER})/(tmp|run|dev|var/(tmp|cache|log|lib/apt)|root/\.cache)(/|$)"
)
# What the sandbox and Python keep for themselves.
OURS = re.compile(
    rf"(?!{UNKNOWN_FOLDER}){RUN_FOLDER}|{sandbox.NIX_STORE}/|/etc/ld\.so\.cache$|.*/__pycache__(/|$)"
)
_ABSENT = ("ENOENT", "ENOTDIR")


def unknowns_of(
    state: StageState, code: Code, result: Result, mounts: Mapping[str, Path]
) -> list[Unknown]:
    """List what a step has depended on, and the replay does not know."""
    found = [
        *map(needs_network, result.logged("network")),
        *_of_variables(state, code, result),
        *_Files(state, code, result.accesses, mounts).unknowns(),
        *_of_packages(state, result),
        *(Unknown(f"needs the repository's history ({c})") for c in result.logged("history")),
    ]
    return list(dict.fromkeys(found))


def _of_variables(state: StageState, code: Code, result: Result) -> Iterator[Unknown]:
    for name in (*code.unset_variables, *result.logged("variable")):
        if not state.variables.is_known(name):
            yield unknown_variable(name)


def _of_packages(state: StageState, result: Result) -> Iterator[Unknown]:
    for name in unknown_values(result):
        yield Unknown(f"depends on {name}, and only the engine's own code can run here")
    for name in result.logged("calls"):
        yield Unknown(f"calls {name}, and only the engine's own code can run here")
    for name in (*result.logged("absent"), *result.logged("metadata"), *result.logged("unfound")):
        yield Unknown(f"looks for the package {name}, which the base image may have")
    for folder in result.logged("venv"):
        if folder != state.rootfs.prefix:
            yield Unknown(f"makes a second Python environment, {folder}")
    if result.logged("searches") or any(_searches(state, result.accesses)):
        advice = "Name the folders of the packages that it is for"
        yield Unknown("searches all of site-packages, which here lacks the other packages", advice)


def _searches(state: StageState, accesses: Sequence[Access]) -> Iterator[Access]:
    """Yield the listings of site-packages that could have found something in another package."""
    # Python lists it for every import, so sitecustomize.py tells which of those are searches.
    pythons = {
        access.process for access in accesses if access.path.startswith(f"{RUN_FOLDER}/venv/guest")
    }
    harmless = rf".*\b{state.engine.package}(/.*|\*)?|__pycache__|\*\.py[co]"
    for access in accesses:
        if access.use is Use.LIST and access.path == state.rootfs.site:
            program, *words = access.command or [""]
            tests = [word for last, word in pairwise(words) if last in ("-name", "-path")]
            is_narrow = program.endswith("find") and any(re.fullmatch(harmless, t) for t in tests)
            if not (is_narrow or access.process in pythons or re.search("python|git", program)):
                yield access


def missed_paths(state: StageState, accesses: Iterable[Access]) -> list[str]:
    """List the paths that a step looked for in vain, and did not then make."""
    own = [a for a in accesses if not (a.is_a_probe or OURS.match(a.path))]
    made = {access.path for access in own if access.use is Use.WRITE and not access.error}
    missed = dict.fromkeys(access.path for access in own if access.error in _ABSENT)
    paths = map(state.rootfs.resolve, (path for path in missed if path not in made))
    return [
        p for p in paths if sandbox.is_host_path(p) or not os.path.lexists(state.rootfs.real(p))
    ]


class _Files:
    """Judges the paths that one step has used."""

    def __init__(
        self, state: StageState, code: Code, accesses: Sequence[Access], mounts: Mapping[str, Path]
    ) -> None:
        self._state, self._accesses, self._mounts = state, accesses, mounts
        # Programs look for many optional files of their own. Only those count that the code names.
        self._words = set(re.findall(r"[\w.+*@-]+", text := code.text))
        self._paths = {path.rstrip("/") for path in re.findall(r"(?:/[\w.+@-]+)+", text)}
        self._found = {posixpath.basename(a.path) for a in accesses if not a.error}
        self._installed = state.rootfs.packages.owners()
        self._search_path = state.variables.values["PATH"].split(":")

    def unknowns(self) -> Iterator[Unknown]:
        for access in dict.fromkeys(a._replace(process=0, command=()) for a in self._accesses):
            yield from () if OURS.match(access.path) else self._of_access(access)
        for path in missed_paths(self._state, self._accesses):
            yield from self._of_missed(path)

    def _of_access(self, access: Access) -> Iterator[Unknown]:
        state, path, name = self._state, access.path, posixpath.basename(access.path)
        is_inside = state.rootfs.installed_name(path) is not None
        if access.error == "EBUSY" and is_inside:
            advice = "If it builds from a clone, name that as SPEC: git+URL@COMMIT, with --binaries"
            yield Unknown(f"removes {path} for another copy of the engine, such as a clone", advice)
        elif access.error == "EROFS":
            yield Unknown(f"changes {path}, among the base image's own files")
        elif access.error:
            return
        elif line := state.incomplete.get(path):
            yield Unknown(f"uses {path}, which line {line} could not make", is_download=True)
        elif access.use is Use.APPEND and not (is_inside or self._is_the_dockerfiles(path)):
            yield Unknown(f"appends to {path}, which the base image may have")
        elif access.use is Use.RUN and sandbox.is_host_path(path) and not _PORTABLE.fullmatch(name):
            yield Unknown(f"runs the base image's {name}, whose result may depend on the machine")
        elif path in self._paths and path.startswith(("/proc/", "/sys/")):
            yield Unknown(f"reads {path}, which depends on the CPU and the machine")
        elif path in self._paths and sandbox.is_host_path(path) and path.count("/") > 2:
            if not _PROGRAM.fullmatch(path):
                yield Unknown(f"uses {path}, one of the base image's own files")
        elif is_inside and access.use is Use.READ and not state.has_engine:
            yield Unknown(f"reads the engine of the image {state.stage.image}")

    def _is_the_dockerfiles(self, path: str) -> bool:
        """Say whether only the Dockerfile can have put something at this path."""
        own, folders = self._state.own_paths, [path, *map(str, PurePosixPath(path).parents)]
        is_own = any(folder in own or folder in self._mounts for folder in folders)
        return is_own or path in self._state.outside or bool(SCRATCH.match(path))

    def _of_missed(self, path: str) -> Iterator[Unknown]:
        state, rootfs = self._state, self._state.rootfs
        if (name := rootfs.installed_name(path)) is not None:
            top = name.partition("/")[0]
            is_the_engines = top in self._installed or rootfs.engine.role(name) is not Role.UNKNOWN
            if not is_the_engines and (top in self._words or "/" in name) and top[:1] not in "._":
                yield Unknown(f"looks for {top} in site-packages, which the base image may have")
            return
        # An image has the engine only once, so it is known not to be in another site-packages.
        site = rootfs.other_site(path)
        is_elsewhere = site and f"{path}/".startswith(f"{site}/{rootfs.engine.package}/")
        if path == site or is_elsewhere or not self._is_named(path):
            return
        is_program = _PROGRAM.fullmatch(path) or posixpath.dirname(path) in self._search_path
        if is_program and not os.path.lexists(rootfs.real(path)):
            if (name := posixpath.basename(path)) not in self._found:
                yield Unknown(f"needs the base image's {name}")
        elif os.path.lexists(rootfs.real(path)):
            advice = "Put that file elsewhere, such as in /usr/local/bin"
            yield Unknown(f"uses {path}, where the sandbox shows this machine's files", advice)
        elif state.unfinished and not path.startswith(("/var/", "/root/.cache")):
            line = max(state.unfinished)
            yield Unknown(f"looks for {path}, which line {line} may make", is_download=True)
        elif not self._is_the_dockerfiles(path) and not state.base_lacks(path):
            shown = path.replace(UNKNOWN_FOLDER, ".")
            parent, found, _ = f"{path}/".rpartition(f"/{rootfs.engine.package}/")
            advice = f"If the engine's package is in {parent}, add --site {parent}" if found else ""
            yield Unknown(f"looks for {shown}, which the base image may have", advice)

    def _is_named(self, path: str) -> bool:
        """Say whether the step's code has the first part of a path that does not exist."""
        rootfs = self._state.rootfs

        def exists(path: str) -> bool:
            if mount := next((m for m in self._mounts if f"{path}/".startswith(f"{m}/")), None):
                return os.path.exists(f"{self._mounts[mount]}{path.removeprefix(mount)}")
            is_hosts = sandbox.is_host_path(path) or path.startswith(("/proc", "/dev"))
            return os.path.exists(path if is_hosts else rootfs.real(path))

        while not exists(parent := posixpath.dirname(path)):
            path = parent
        name = posixpath.basename(path)
        return name in self._words and name not in (".git", "HEAD", "-")
