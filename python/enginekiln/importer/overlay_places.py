"""Decides where in the tree each file of an overlay goes."""

import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.engines.engine import SITE, Role
from enginekiln.importer.staleness import distance
from enginekiln.patches.patching import PatchedTree

_ABOUT_THE_OVERLAY = re.compile(r"\.(md|sh|patch|diff)$|(^|/)(Dockerfile|LICENSE|NOTICE)[^/]*$")
# Tuned configurations are found by name, as in `E=8,N=3584,device_name=NVIDIA_H200.json`.
_KEY = re.compile(r"(?:^|,)(\w+)=")
_ENOUGH_LINES = 10


class _Root(NamedTuple):
    """A folder of the overlay, and the folder of the tree that it is copied over."""

    given: str
    known: str

    def place(self, path: str) -> str:
        return self.known + path.removeprefix(self.given)


def place_overlay(tree: PatchedTree, folder: Path, given: dict[str, bytes]) -> dict[str, str]:
    """The path in the tree of each file that is part of the package."""
    placer = _Placer(tree, folder, given)
    spelled = {path: place for path in given if (place := placer.spelled(path))}
    if any(tree.source.engine.role(place) is Role.SHIPPED for place in spelled.values()):
        return spelled | placer.beside(spelled)
    loose = [path for path in given if path not in spelled]
    return spelled | placer.inferred(loose)


def _code(data: bytes) -> set[bytes]:
    """Unrelated files share their licence, and some imports."""
    lines = {line.strip() for line in data.splitlines()}
    return {line for line in lines if line and not line.startswith((b"#", b"//"))}


def _resembles(old: bytes, new: bytes) -> bool:
    first, second = _code(old), _code(new)
    shared = len(first & second)
    return 2 * shared > len(first) or (shared >= _ENOUGH_LINES and 2 * shared > len(second))


class _Placer:
    def __init__(self, tree: PatchedTree, folder: Path, given: dict[str, bytes]) -> None:
        self._tree, self._folder, self._given = tree, folder, given
        self._engine, self._package = tree.source.engine, f"{tree.source.engine.package}/"
        present = (
            p for p in {*tree.source.wheel.names, *tree.changes} if tree.changes.get(p, True)
        )
        self._paths = sorted(path for path in present if path.startswith(self._package))
        self._folders = {f"{parent}/" for path in self._paths for parent in Path(path).parents[:-1]}

    def spelled(self, path: str) -> str | None:
        """Where the path itself says: it goes through site-packages, the package or the sources."""
        engine, name = self._engine, self._folder.resolve().name
        if installed := re.search(r"(?:.*/)?(?:site|dist)-packages/(.*)", f"{name}/{path}"):
            return engine.tree_path(SITE + installed[1])
        if name == engine.package and not any(p.startswith(self._package) for p in self._given):
            inside = self._package + path
            return inside if not _is_about(path) or self._is_edit(path, inside) else None
        parts = path.split("/")
        tails = [engine.tree_path("/".join(parts[at:])) for at in range(len(parts))]
        if engine.role(tails[0]) not in (Role.SHIPPED, Role.UNKNOWN):
            is_the_packages = f"{self._package}{parts[0]}/" in self._folders
            has_package = any(p.startswith(self._package) for p in self._given)
            return None if _is_about(path) or (is_the_packages and not has_package) else tails[0]
        inside_package = [tail for tail in tails if tail.startswith(self._package)]
        known = (tail for tail in inside_package if f"{posixpath.dirname(tail)}/" in self._folders)
        return next(known, inside_package[-1] if inside_package else None)

    def _is_edit(self, path: str, place: str) -> bool:
        """An overlay's own README is no new version of the package's."""
        old = self._tree.get(place)
        return old is not None and _resembles(old.data, self._given[path])

    def beside(self, spelled: dict[str, str]) -> dict[str, str]:
        """What lies next to the package's folder, if Python or the overlay would load it."""
        root = next((p.removesuffix(to) for p, to in spelled.items() if p.endswith(to)), "")
        loose = {
            p.removeprefix(root): p for p in self._given if p not in spelled and p.startswith(root)
        }
        found: dict[str, str] = {}
        size = -1
        while size < (size := len(found)):
            text = b"\n".join(self._given[path] for path in [*spelled, *found])
            used = {*re.findall(rb"(?:import|from) +(\w+)", text), b"sitecustomize"}
            for name, path in loose.items():
                module = name.partition("/")[0].removesuffix(".py")
                if module.endswith(".pth") or module.encode(errors="replace") in used:
                    found[path] = SITE + name
        return found

    def inferred(self, paths: list[str]) -> dict[str, str]:
        """A namesake proves nothing: only a file that resembles one tells where a folder goes."""
        votes = {path: root for path in paths if (root := self._vote(path))}
        # Bare names may each be mounted somewhere else, but folders are copied whole.
        firm = {root for path, root in votes.items() if "/" in path.removeprefix(root.given)}
        name = self._folder.resolve().name
        firm |= {root for root in votes.values() if not firm and root.known.endswith(f"/{name}/")}
        places = {}
        for path in paths:
            roots = [root for root in firm if path.startswith(root.given)]
            if len(roots) != 1:
                roots = [votes[path]] if path in votes else self._likely_roots(path, votes)
            is_inside = len(roots) == 1 and "/" in path.removeprefix(roots[0].given)
            is_edit = any(self._is_edit(path, root.place(path)) for root in roots)
            if _is_about(path) and not is_inside and not is_edit:
                continue
            if len(roots) != 1:
                raise InputError(
                    f"where {self._folder / path} goes is ambiguous. Put it in the folders that it "
                    f"has in the package, starting with {self._package}."
                )
            places[path] = roots[0].place(path)
            if places[path] != self._package + path:
                note(f"{self._folder / path} goes to {places[path]}")
        return places

    def _likely_roots(self, path: str, votes: dict[str, _Root]) -> list[_Root]:
        """Those of its neighbours, or else the folders that are named, or name files, alike."""
        folder = posixpath.dirname(path)
        near = {root for other, root in votes.items() if posixpath.dirname(other) == folder}
        if roots := near or {root for root in votes.values() if path.startswith(root.given)}:
            return list(roots)
        named = posixpath.join(self._folder.resolve().name, folder).rstrip("/")
        if ends := [known for known in self._folders if known.endswith(f"/{named}/")]:
            return [_Root(f"{folder}/" if folder else "", known) for known in ends]
        if keys := _KEY.findall(posixpath.basename(path)):
            alike = (p for p in self._paths if _KEY.findall(posixpath.basename(p)) == keys)
            if homes := {f"{posixpath.dirname(known)}/" for known in alike}:
                return [_Root(f"{folder}/" if folder else "", home) for home in homes]
        top = self._package + path.partition("/")[0]
        return (
            [_Root("", self._package)] if f"{top}/" in self._folders or top in self._paths else []
        )

    def _vote(self, path: str) -> _Root | None:
        parts, data = path.split("/"), self._given[path]
        for at in range(len(parts)):
            tail = "/".join(parts[at:])
            namesakes = (known for known in self._paths if known.endswith(f"/{tail}"))
            files = ((known, file.data) for known in namesakes if (file := self._tree.get(known)))
            ranked = sorted(
                (distance(old, data), known) for known, old in files if _resembles(old, data)
            )
            if len(ranked) > 1 and 2 * ranked[0][0] >= ranked[1][0]:
                return None
            if ranked:
                return _Root(path.removesuffix(tail), ranked[0][1].removesuffix(tail))
            # A folder of the package is no wrapper to look past.
            if any(known.endswith(f"/{parts[at]}/") for known in self._folders):
                break
        return None


def _is_about(path: str) -> bool:
    return bool(_ABOUT_THE_OVERLAY.search(path))
