"""Which extensions a series makes stale, and which of them can be compiled."""

import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.text import decode, encode
from enginekiln.build.native.cmake import EXTERNAL, Sources, Tools, derive, is_build_file
from enginekiln.build.native.includes import Scanner
from enginekiln.build.native.recipe import Recipe
from enginekiln.engines.engine import Role, is_cmake_source
from enginekiln.engines.source import SourceTree
from enginekiln.gpu.arch import ARCHITECTURES
from enginekiln.patches.patching import PatchedTree

# The revisions that a registry has, and the repository that holds each.
CUTLASS = {"v4.4.2": "enginekiln_cutlass"}


class Part(NamedTuple):
    """Another repository's sources, which upstream adds to an extension and no registry has."""

    project: str
    archs: list[str]

    def __str__(self) -> str:
        return f"without the ops of {self.project} on {', '.join(self.archs)}"


class Extension(NamedTuple):
    name: str
    sources: int
    inputs: frozenset[str]
    obstacle: str | None  # Why it cannot be compiled.
    lacks: list[Part]


class Choice(NamedTuple):
    extensions: list[Extension]  # As the patches leave them.
    users: dict[str, list[str]]  # For each changed file, the extensions that it goes into.
    refusals: dict[str, str]  # For each changed file that cannot reach a binary, why.

    @property
    def stale(self) -> list[str]:
        return sorted({name for names in self.users.values() for name in names})


def with_generated(sources: Sources, recipe: Recipe) -> Sources:
    return {**sources, **{path: encode(text) for path, text in recipe.generated.items()}}


def extensions_of(sources: Sources, base: SourceTree, tools: Tools) -> list[Extension]:
    """Over all architectures, as upstream's binary holds the host code of them all."""
    recipe = derive(sources, ARCHITECTURES, tools)
    files = with_generated(sources, recipe)
    scanner = Scanner(files)
    steering = {p for p in sources if is_build_file(p) and not p.startswith(("csrc/", EXTERNAL))}
    scripts = {path for path in sources if path.startswith("csrc/") and path.endswith(".py")}
    patches_torch = any(path.startswith("cmake/patches/pytorch") for path in sources)
    found = []
    for name, units in recipe.extensions.items():
        if missing := [unit.source for unit in units if unit.source not in files]:
            raise InputError(f"the build files list {missing[0]}, which is not there. Add it.")
        closures = [scanner.closure(unit.source, unit.includes) for unit in units]
        inputs = frozenset().union(*(closure.files for closure in closures))
        inputs |= steering - set(base.engine.other_devices)
        inputs |= _generators(scripts, inputs & recipe.generated.keys(), sources)
        obstacle = None
        if recipe.cutlass not in CUTLASS and any(closure.needs_cutlass for closure in closures):
            obstacle = f"it needs CUTLASS {recipe.cutlass}, which no registry has"
        elif patches_torch and any(h.startswith("torch/") for c in closures for h in c.outside):
            obstacle = "upstream's build patches torch's headers, which this one does not"
        if f"{base.engine.package}/{name}.abi3.so" in base.wheel:
            found.append(Extension(name, len(units), inputs, obstacle, _parts(name, sources)))
    return found


def _project(path: str) -> str:
    return posixpath.basename(path).removesuffix(".cmake")


def _parts(extension: str, sources: Sources) -> list[Part]:
    parts = []
    for path in sorted(filter(lambda path: path.startswith(EXTERNAL), sources)):
        text = decode(sources[path])
        if re.search(rf"target_sources\(\s*{extension}\s", text):
            lists = re.findall(r'cuda_archs_loose_intersection\(\w+ "([^"]*)"', text)
            majors = set(map(int, re.findall(r"(\d+)\.", ";".join(lists))))
            archs = [str(arch) for arch in ARCHITECTURES if not majors or arch.major in majors]
            parts.append(Part(_project(path), archs))
    return parts


def _generators(scripts: set[str], generated: frozenset[str], sources: Sources) -> set[str]:
    """A script writes below its own folder. Those that it imports count too."""
    writers = {
        s for s in scripts if any(g.startswith(posixpath.dirname(s) + "/") for g in generated)
    }
    text = b"".join(sources[script] for script in writers)
    return writers | {s for s in scripts if f"from {posixpath.basename(s)[:-3]} ".encode() in text}


def _external_inputs(sources: Sources) -> dict[str, str]:
    """The files of this tree that go into other repositories' extensions, and into which."""
    scanner, users = Scanner(sources), {}
    for path in filter(lambda path: path.startswith(EXTERNAL), sources):
        project = _project(path)
        users[path] = project
        for source in re.findall(r"(?<![\w/])csrc/[\w/.]+", decode(sources[path])):
            users |= dict.fromkeys(scanner.closure(source, ["csrc"]).files, project)
    return users


def native_sources(tree: PatchedTree) -> Sources:
    paths = sorted(set(filter(is_cmake_source, [*tree.source.paths, *tree.changes])))
    return {path: file.data for path in paths if (file := tree.get(path))}


def reaches_cuda(touched: Collection[str], tree: PatchedTree) -> bool:
    """Whether one of these files is, or is included by, one that is not for another device."""
    sources, role = native_sources(tree), tree.source.engine.role
    if any(role(path) is not Role.OTHER_DEVICE for path in touched):
        return True
    scanner = Scanner(sources)
    ours = (path for path in sources if role(path) is not Role.OTHER_DEVICE)
    return any(not scanner.closure(path, ["csrc"]).files.isdisjoint(touched) for path in ours)


def choose(touched: Collection[str], tree: PatchedTree, tools: Tools) -> Choice:
    base = tree.source
    stock, patched = native_sources(PatchedTree(base)), native_sources(tree)
    chosen = Choice(extensions_of(patched, base, tools), {}, {})
    before = {e.name: e.inputs for e in extensions_of(stock, base, tools)}
    external = _external_inputs(stock) | _external_inputs(patched)
    for path in touched:
        users = [e for e in chosen.extensions if path in e.inputs or path in before.get(e.name, ())]
        blocked = [(e.name, e.obstacle) for e in users if e.obstacle]
        if path in external:
            blocked.append((external[path], "its other sources are in another repository"))
        if blocked:
            chosen.refusals[path] = (
                f"changes {path}, which goes into {blocked[0][0]}. That extension cannot be "
                f"compiled: {blocked[0][1]}. Upstream's binary would be older than the patch, "
                "so remove that file's hunks."
            )
        elif users:
            chosen.users[path] = [extension.name for extension in users]
        elif base.engine.role(path) is Role.OTHER_DEVICE:
            continue
        elif path not in stock and path.endswith((".cu", ".cpp")):
            chosen.refusals[path] = (
                f"adds {path}, which no extension lists. Add it to CMakeLists.txt."
            )
        else:
            # Not left out: the file may be in an extension that the derivation missed.
            chosen.refusals[path] = (
                f"changes {path}, which goes into none of the extensions that the build files "
                "describe for CUDA. Remove that file's hunks."
            )
    return chosen
