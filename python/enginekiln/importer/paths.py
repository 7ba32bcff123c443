"""Maps the paths in a user's diff to files of the engine's tree, and says which a wheel takes."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

from enginekiln.base.errors import InputError
from enginekiln.engines import ENGINES, neighbour_of
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.source import SourceTree
from enginekiln.fetch.pin import canonical_name
from enginekiln.patches.patching import PatchedTree

# The engines' usual requirements whose modules do not follow from their distribution's name.
MODULES = {
    **{name: (engine.package,) for name, engine in ENGINES.items()},
    "amd-aiter": ("aiter", "aiter_meta"),
    "apache-tvm-ffi": ("tvm_ffi",),
    "conch-triton-kernels": ("conch",),
    "nvidia-cutlass-dsl": ("cutlass", "nvidia_cutlass_dsl"),
    "nvidia-ml-py": ("pynvml",),
    "opencv-python-headless": ("cv2",),
    "pillow": ("PIL",),
    "pytorch-triton": ("triton",),
    "pytorch-triton-rocm": ("triton",),
    "pyyaml": ("yaml",),
    "pyzmq": ("zmq",),
    "triton": ("triton",),
    "triton-rocm": ("triton",),
}


def by_module(packages: Iterable[str]) -> dict[str, str]:
    """Map each module that some distributions install to the shortest of their names."""
    return {
        module: name
        for name in sorted(packages, key=lambda name: (-len(name), name))
        for module in MODULES.get(name, (name.replace("-", "_"),))
    }


KNOWN_MODULES = by_module(MODULES)


@cache
def required_packages(source: SourceTree) -> dict[str, str]:
    """Map each of the engine's requirements to its pinned version, or to ""."""
    found = {}
    for text in source.wheel.header_values("METADATA", "Requires-Dist"):
        need = re.match(r"([\w.-]+)(?:\[.*?\])? *(?:== *([\w.+]*\w)(?![\w.*+]))?", text)
        if need and not re.search(r"\bextra *==", text):
            found[canonical_name(need[1])] = need[2] or ""
    return found


def reason_to_leave_out(
    source: SourceTree, path: str, installed: Collection[str] = ()
) -> str | None:
    """Say why a change to `path` cannot go into a patch, or return None if it can.

    `installed` names the modules of more packages that are installed beside the engine.
    """
    role = source.engine.role(path)
    if role in (Role.UNSHIPPED, Role.PACKAGING) or (role is Role.REQUIREMENTS and not source.sdist):
        return "no wheel takes it from a patch"
    owner = _other_package(source, path, installed)
    return owner and f"it belongs to {owner}, which is another wheel"


def _other_package(source: SourceTree, path: str, installed: Collection[str] = ()) -> str | None:
    """Return the package beside the engine that a path belongs to, if it is a known one."""
    if neighbour := neighbour_of(source.engine, path):
        return neighbour
    top = path.removeprefix(SITE).partition("/")[0]
    others = {module: module for module in installed} | KNOWN_MODULES
    owner = (others | by_module(required_packages(source))).get(top)
    return owner if path.startswith(SITE) and owner != source.engine.name else None


def refuse_other_packages(source: SourceTree, paths: Iterable[str], subject: object) -> None:
    """Refuse an input that also changes another package, as its patch would be only a part."""
    for path in paths:
        if owner := _other_package(source, path):
            raise InputError(
                f"{subject} also changes {path}, which belongs to {owner}. Import that part on "
                f"LANE/{owner}. Then add --force here, to take the part for {source.engine.name}."
            )


class Locator:
    """Resolves paths that have an unknown prefix, such as `a/`, `/opt/venv/...` or none."""

    def __init__(self, tree: PatchedTree) -> None:
        self._engine = tree.source.engine
        present = {*tree.source.paths, *tree.changes}
        self._paths = {p for p in present if tree.changes.get(p, True) and ".dist-info/" not in p}
        self._folders = {posixpath.dirname(path) for path in self._paths}
        # Counts each pair of a prefix in the diff and the prefix in the tree that it stood for.
        self._prefixes: Counter[tuple[str, str]] = Counter()

    def _tails(self, path: str) -> list[str]:
        """List the path without ever more of its leading folders, as paths in the tree."""
        parts = path.strip("/").split("/")
        installed = [at for at, part in enumerate(parts) if part.endswith("-packages")]
        starts = [installed[-1] + 1] if installed else range(len(parts))
        # Tests and docs mirror the package's folders, so their tails would match by mistake.
        if self._engine.role(path) is Role.UNSHIPPED:
            starts = [0]
        prefix = SITE if installed else ""
        return [self._engine.tree_path(prefix + "/".join(parts[start:])) for start in starts]

    def candidates(self, path: str) -> list[str]:
        """List the existing files that a path may mean, the likeliest first."""
        if neighbour_of(self._engine, path):
            return []
        package, tails = self._engine.package + "/", self._tails(path)
        inside = package + path.strip("/")
        own = self._engine.tree_path(path)
        exact = [tail for tail in tails if tail in self._paths and ("/" in tail or tail == own)]
        if exact or (inside in self._paths and "/" in path):
            return exact[:1] + ([inside] if inside in self._paths else [])
        if package in f"/{path}" or self.is_elsewhere(path):
            return []
        shipped = [known for known in self._paths if known.startswith(package)]
        for tail in tails:
            if found := sorted(known for known in shipped if known.endswith(f"/{tail}")):
                return found
        return []

    def is_elsewhere(self, path: str) -> bool:
        """Say whether a path is in the engine's repository, but outside its package."""
        role = self._engine.role(self._engine.tree_path(path))
        return role not in (Role.SHIPPED, Role.UNKNOWN)

    def learn(self, path: str, found: str) -> None:
        """Record that `path` meant `found`, so that new files with its prefix go there too."""
        given, known = path.split("/"), found.split("/")
        while given and known and given[-1] == known[-1]:
            given.pop()
            known.pop()
        self._prefixes["".join(f"{p}/" for p in given), "".join(f"{p}/" for p in known)] += 1

    def place(self, path: str) -> str | None:
        """Choose the path in the tree for a new file. Return None if that is ambiguous."""
        package = self._engine.package
        if self.is_elsewhere(path):
            return self._engine.tree_path(path)
        if "-packages/" in path:
            return self._tails(path)[0]
        for (given, known), _ in self._prefixes.most_common():
            if path.startswith(given) and (given or known):
                return known + path.removeprefix(given)
        inside = [tail for tail in self._tails(path) if tail.startswith(f"{package}/")]
        options = [*inside, f"{package}/{path}"] if "/" in path else []
        known_folder = [option for option in options if posixpath.dirname(option) in self._folders]
        return next(iter(known_folder or inside[-1:]), None)
