"""Signs that whole files come from another release. They would undo upstream's later work."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator

from enginekiln.lanes.releases import cached_releases, named_file
from enginekiln.patches.patching import Files, PatchedTree
from enginekiln.wheels.wheel import Wheel

_DEFINITION = re.compile(rb"^\s*(?:async def|def|class) (\w+)", re.M)
_MANY_LINES = 30


def distance(one: bytes, other: bytes) -> int:
    """How many lines only one of them has."""
    first, second = Counter(one.splitlines()), Counter(other.splitlines())
    return (first - second).total() + (second - first).total()


def signs_of_another_release(tree: PatchedTree, files: Files) -> tuple[list[str], list[str]]:
    """Those that leave no doubt, and those that a deliberate change could give too."""
    pairs = {
        path: (found.data if (found := tree.get(path)) else b"", file.data)
        for path, file in files.items()
        if file
    }
    certain, likely = list(_nearer_releases(tree, pairs)), []
    for path, (old, new) in pairs.items():
        if path.endswith(".py"):
            broken = _broken_imports(tree, files, new) - _broken_imports(tree, {}, old)
            certain += [f"{path} imports {name}, which is not there" for name in sorted(broken)]
        lost = sorted(set(_DEFINITION.findall(old)) - set(_DEFINITION.findall(new)))
        removed = (Counter(old.splitlines()) - Counter(new.splitlines())).total()
        if lost:
            likely.append(f"{path} removes {b', '.join(lost[:5]).decode()}")
        elif removed > _MANY_LINES:
            likely.append(f"{path} removes {removed} of upstream's lines")
    return certain, likely


def _nearer_releases(tree: PatchedTree, pairs: dict[str, tuple[bytes, bytes]]) -> Iterator[str]:
    for release in cached_releases(tree.source.engine):
        with Wheel(named_file(release.wheel)) as wheel:
            shared = [path for path in pairs if path in wheel and path in tree.source.wheel]
            here = sum(distance(*pairs[path]) for path in shared)
            there = sum(distance(bytes(wheel.read(path)), pairs[path][1]) for path in shared)
        if there < here and release.wheel.version != tree.source.wheel.name.version:
            yield f"it differs from {release} in {there} lines, and from this one in {here}"


def _broken_imports(tree: PatchedTree, files: Files, code: bytes) -> set[str]:
    """Of those at the top level, which nothing guards."""

    def text(module: str) -> bytes | None:
        stem = module.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if file := files.get(path) or tree.get(path):
                return file.data
        known = any(
            p.startswith((f"{stem}/", f"{stem}.")) for p in [*files, *tree.source.wheel.names]
        )
        return b"__getattr__" if known else None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            body = ast.parse(code).body
        except (SyntaxError, ValueError):
            return set()
    broken = set()
    for node in body:
        module = node.module if isinstance(node, ast.ImportFrom) and not node.level else None
        if (
            isinstance(node, ast.ImportFrom)
            and module
            and module.split(".")[0] == tree.source.engine.package
        ):
            found = text(module)
            if found is None:
                broken.add(module)
            elif not re.search(rb"__getattr__|import \*", found):
                words = {*re.findall(r"\w+", found.decode(errors="replace")), "*"}
                names = (
                    f"{module}.{alias.name}" for alias in node.names if alias.name not in words
                )
                broken |= {name for name in names if text(name) is None}
    return broken
