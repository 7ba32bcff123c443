"""Decides to which path in the engine's tree each file of an overlay folder belongs.

A path that names the package or site-packages says so itself. For other files, the folder is
inferred from the engine's files that they resemble.
"""

import posixpath
import re
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import note
from enginekiln.engines.engine import SITE, Role
from enginekiln.importer.staleness import distance
from enginekiln.patches.patching import PatchedTree

# Files that usually describe or install an overlay, and are no part of it.
_ABOUT_THE_OVERLAY = re.compile(r"\.(md|sh|patch|diff)$|(^|/)(Dockerfile|LICENSE|NOTICE)[^/]*$")
# Tuned configurations are found by name, as in `E=8,N=3584,device_name=NVIDIA_H200.json`.
_KEY = re.compile(r"(?:^|,)(\w+)=")
_ENOUGH_LINES = 10


class _Root(NamedTuple):
    """A folder of the overlay, and the folder of the tree that it is copied over."""

    in_overlay: str
    in_tree: str

    def place(self, path: str) -> str:
        return self.in_tree + path.removeprefix(self.in_overlay)


def place_overlay(tree: PatchedTree, folder: Path, contents: dict[str, bytes]) -> dict[str, str]:
    """Map each of the overlay's files that belongs in the wheel to its path in the tree."""
    placer = _Placer(tree, folder, contents)
    explicit = {path: place for path in contents if (place := placer.explicit(path))}
    if any(tree.source.engine.role(place) is Role.SHIPPED for place in explicit.values()):
        return explicit | placer.beside(explicit)
    loose = [path for path in contents if path not in explicit]
    return explicit | placer.inferred(loose)


def _code_lines(data: bytes) -> set[bytes]:
    """Return a file's lines without its comments, as unrelated files share their licence text."""
    lines = {line.strip() for line in data.splitlines()}
    return {line for line in lines if line and not line.startswith((b"#", b"//"))}


def _resembles(old: bytes, new: bytes) -> bool:
    """Say whether two files share enough lines to be versions of one file."""
    first, second = _code_lines(old), _code_lines(new)
    shared = len(first & second)
    return 2 * shared > len(first) or (shared >= _ENOUGH_LINES and 2 * shared > len(second))


class _Placer:
    def __init__(self, tree: PatchedTree, folder: Path, contents: dict[str, bytes]) -> None:
        self._tree, self._folder, self._contents = tree, folder, contents
        self._engine, self._package = tree.source.engine, f"{tree.source.engine.package}/"
        names = {*tree.source.wheel.names, *tree.changes}
        present = (p for p in names if tree.changes.get(p, True))
        self._paths = sorted(path for path in present if path.startswith(self._package))
        self._folders = {f"{parent}/" for path in self._paths for parent in Path(path).parents[:-1]}

    def explicit(self, path: str) -> str | None:
        """Place a file by its path alone: through site-packages, the package or native sources."""
        engine, name = self._engine, self._folder.resolve().name
        if installed := re.search(r"(?:.*/)?(?:site|dist)-packages/(.*)", f"{name}/{path}"):
            return engine.tree_path(SITE + installed[1])
        has_package = any(p.startswith(self._package) for p in self._contents)
        is_about = _ABOUT_THE_OVERLAY.search(path)
        if name == engine.package and not has_package:
            inside = self._package + path
            return inside if not is_about or self._is_edit(path, inside) else None
        parts = path.split("/")
        tails = [engine.tree_path("/".join(parts[at:])) for at in range(len(parts))]
        if engine.role(tails[0]) not in (Role.SHIPPED, Role.UNKNOWN):
            is_the_packages = f"{self._package}{parts[0]}/" in self._folders
            return None if is_about or (is_the_packages and not has_package) else tails[0]
        inside_package = [tail for tail in tails if tail.startswith(self._package)]
        known = (tail for tail in inside_package if f"{posixpath.dirname(tail)}/" in self._folders)
        return next(known, inside_package[-1] if inside_package else None)

    def _is_edit(self, path: str, place: str) -> bool:
        """Say whether a file is a new version of `place`. An overlay's own README is not."""
        old = self._tree.get(place)
        return old is not None and _resembles(old.data, self._contents[path])

    def beside(self, explicit: dict[str, str]) -> dict[str, str]:
        """Place the files next to the package's folder that Python or the overlay would import."""
        root = next((p.removesuffix(to) for p, to in explicit.items() if p.endswith(to)), "")
        unplaced = (path for path in self._contents if path not in explicit)
        loose = {path.removeprefix(root): path for path in unplaced if path.startswith(root)}
        found: dict[str, str] = {}
        size = -1
        while size < (size := len(found)):
            text = b"\n".join(self._contents[path] for path in [*explicit, *found])
            used = {*re.findall(rb"(?:import|from) +(\w+)", text), b"sitecustomize"}
            for name, path in loose.items():
                module = name.partition("/")[0].removesuffix(".py")
                if module.endswith(".pth") or module.encode(errors="replace") in used:
                    found[path] = SITE + name
        return found

    def inferred(self, paths: list[str]) -> dict[str, str]:
        """Place files whose paths do not name the package, or refuse if that is ambiguous.

        The same name alone proves nothing: only a file that resembles one of the engine's shows
        where its folder goes.
        """
        by_content = {path: root for path in paths if (root := self._root_by_content(path))}
        # Loose files may each be mounted somewhere else, but a folder is copied as a whole.
        folder_roots = {
            root for path, root in by_content.items() if "/" in path.removeprefix(root.in_overlay)
        }
        if not folder_roots:
            ending = f"/{self._folder.resolve().name}/"
            folder_roots = {root for root in by_content.values() if root.in_tree.endswith(ending)}
        places = {}
        for path in paths:
            roots = [root for root in folder_roots if path.startswith(root.in_overlay)]
            if len(roots) != 1:
                roots = self._likely_roots(path, by_content)
            is_inside = len(roots) == 1 and "/" in path.removeprefix(roots[0].in_overlay)
            is_edit = any(self._is_edit(path, root.place(path)) for root in roots)
            if _ABOUT_THE_OVERLAY.search(path) and not is_inside and not is_edit:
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

    def _likely_roots(self, path: str, by_content: dict[str, _Root]) -> list[_Root]:
        """List a file's possible roots: its own, its neighbours', or folders with like names."""
        if path in by_content:
            return [by_content[path]]
        folder = posixpath.dirname(path)
        near = {root for other, root in by_content.items() if posixpath.dirname(other) == folder}
        above = {root for root in by_content.values() if path.startswith(root.in_overlay)}
        if roots := near or above:
            return list(roots)
        named = posixpath.join(self._folder.resolve().name, folder).rstrip("/")
        if ends := [known for known in self._folders if known.endswith(f"/{named}/")]:
            return [_Root(f"{folder}/" if folder else "", known) for known in ends]
        if keys := _KEY.findall(posixpath.basename(path)):
            alike = (p for p in self._paths if _KEY.findall(posixpath.basename(p)) == keys)
            if parents := {f"{posixpath.dirname(known)}/" for known in alike}:
                return [_Root(f"{folder}/" if folder else "", parent) for parent in parents]
        top = self._package + path.partition("/")[0]
        is_known = f"{top}/" in self._folders or top in self._paths
        return [_Root("", self._package)] if is_known else []

    def _root_by_content(self, path: str) -> _Root | None:
        """Infer a file's root from the engine's file of the same name that it clearly resembles."""
        parts, data = path.split("/"), self._contents[path]
        for at in range(len(parts)):
            tail = "/".join(parts[at:])
            same_name = (known for known in self._paths if known.endswith(f"/{tail}"))
            files = ((known, file.data) for known in same_name if (file := self._tree.get(known)))
            distances = {name: distance(old, data) for name, old in files if _resembles(old, data)}
            if distances:
                nearest = min(distances, key=distances.__getitem__)
                least = distances.pop(nearest)
                is_clear = all(2 * least < other for other in distances.values())
                root = _Root(path.removesuffix(tail), nearest.removesuffix(tail))
                return root if is_clear else None
            # Skip only outer folders such as `files/`, and never a folder that the package has.
            if any(known.endswith(f"/{parts[at]}/") for known in self._folders):
                break
        return None
