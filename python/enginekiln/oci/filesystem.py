"""Merges an image's layers into one file tree in memory, as a container would see it.

Links are resolved within that tree, and never on this machine.
"""

import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from enginekiln.oci import blobs
from enginekiln.oci.image import Image
from enginekiln.oci.listing import FILE, FOLDER, HARD_LINK, LINK, Item, items_of, members

WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MAX_LINKS = 40  # As in Linux.
# A folder that a layer uses without listing it.
_IMPLIED = Item("", FOLDER, 0o755, (0, 0), "")


class Node(NamedTuple):
    item: Item
    children: dict[str, "Node"]
    layer: int = 0  # The index of the layer that holds its content.
    member: int = 0  # Its index in that layer.


class Filesystem:
    """An image's merged files. Its paths have no slash at either end."""

    def __init__(self, image: Image) -> None:
        self.image, self._root = image, Node(_IMPLIED, {})
        for number, layer in enumerate(image.layers):
            self._apply(number, items_of(layer, image))

    @classmethod
    def after_each_layer(cls, image: Image) -> Iterator["Filesystem"]:
        """Yield the files as each layer leaves them. The one object changes, so cache nothing."""
        files = cls(image._replace(layers=()))
        for number, layer in enumerate(image.layers):
            files._apply(number, items_of(layer, image))
            yield files

    def _apply(self, layer: int, items: list[Item]) -> None:
        """Add one layer's members to the tree."""
        # Whiteouts hide only what lower layers have.
        for item in (item for item in items if WHITEOUT in item.name):
            folder, _, name = item.name.rpartition("/")
            if name.startswith(WHITEOUT) and (parent := self.node(folder)):
                for hidden in [*parent.children] if name == _OPAQUE else [name[len(WHITEOUT) :]]:
                    parent.children.pop(hidden, None)
        folder, parent = "", self._root
        for number, item in enumerate(items):
            own_folder, _, name = item.name.rpartition("/")
            if name.startswith(WHITEOUT) or name == ".":
                continue
            if own_folder != folder:
                folder, parent = own_folder, self._make_folder(own_folder)
            earlier = parent.children.get(name)
            children = earlier.children if earlier and item.kind == FOLDER else {}
            is_hard_link = item.kind == HARD_LINK
            node = self.entry(item.detail) if is_hard_link else Node(item, children, layer, number)
            if not node or (is_hard_link and node.item.kind == FOLDER):
                raise blobs.damaged(self.image.name, f"{item.name} is a hard link to no file")
            parent.children[name] = node

    def entry(self, path: str) -> Node | None:
        """Return the node at a path. If that is a symbolic link, it is not followed."""
        folder, _, name = path.rpartition("/")
        return parent.children.get(name) if (parent := self.node(folder)) else None

    def _make_folder(self, folder: str) -> Node:
        node = self._root
        for part in filter(None, self.real(folder).split("/")):
            node = node.children.setdefault(part, Node(_IMPLIED, {}))
        return node

    def _resolve(self, path: str) -> list[tuple[str, Node | None]]:
        """Follow a path's links, and return the name and node of each step from the root."""
        waiting, links = path.split("/")[::-1], 0
        steps: list[tuple[str, Node | None]] = [("", self._root)]
        while waiting:
            part, here = waiting.pop(), steps[-1][1]
            node = here and here.children.get(part)
            if part == "..":
                steps = steps[:-1] or steps
            elif node and node.item.kind == LINK and (links := links + 1) <= _MAX_LINKS:
                steps = steps[:1] if node.item.detail.startswith("/") else steps
                waiting += node.item.detail.split("/")[::-1]
            elif part not in ("", "."):
                steps.append((part, node))
        return steps

    def real(self, path: str) -> str:
        """Return the path with its links resolved. It need not exist."""
        return "/".join(part for part, _ in self._resolve(path)[1:])

    def node(self, path: str) -> Node | None:
        return self._resolve(path)[-1][1]

    def file(self, path: str) -> Node | None:
        """Return the node at a path, if that is or leads to a regular file."""
        return node if (node := self.node(path)) and node.item.kind == FILE else None

    def is_file(self, path: str) -> bool:
        return bool(self.file(path))

    def names_in(self, folder: str) -> Collection[str]:
        return node.children.keys() if (node := self.node(folder)) else ()

    def text(self, path: str) -> str:
        """Return what the layer's listing keeps of a file's text, which for most files is none."""
        return node.item.detail if (node := self.file(path)) else ""

    def walk(self, folder: str = "") -> Iterator[tuple[str, Node]]:
        """Yield the path and node of everything below a folder, without following links."""
        waiting = [(folder, top)] if (top := self.node(folder)) else []
        while waiting:
            path, node = waiting.pop()
            found = [(posixpath.join(path, n), child) for n, child in node.children.items()]
            waiting += ((below, child) for below, child in found if child.children)
            yield from found

    def extract(self, paths: Iterable[str], root: Path) -> None:
        """Copy the files at these paths to below `root`. Links become plain files."""
        nodes, outs = [], dict[tuple[int, int], set[Path]]()
        for path in paths:
            if node := self.file(path):
                nodes.append(node)
                out = root / posixpath.normpath(f"/{path}").lstrip("/")
                outs.setdefault((node.layer, node.member), set()).add(out)
        for node, content in self._opened(nodes):
            _write_copies(content, outs[node.layer, node.member], bool(node.item.mode & 0o100))

    def contents(self, nodes: Iterable[Node]) -> dict[str, bytes]:
        """Read files, also those that a later layer hides. Return their contents by sha256."""
        return {node.item.sha256: content.read() for node, content in self._opened(nodes)}

    def _opened(self, nodes: Iterable[Node]) -> Iterator[tuple[Node, IO[bytes]]]:
        """Yield each file with its content. A layer is read once, and only as far as needed."""
        wanted: dict[int, dict[int, Node]] = {}
        for node in nodes:
            wanted.setdefault(node.layer, {})[node.member] = node
        for layer, waiting in wanted.items():
            for number, (_, content) in enumerate(members(self.image.layers[layer], self.image)):
                if content and number in waiting:
                    yield waiting.pop(number), content
                if not waiting:
                    break

    def program(self, name: str) -> str | None:
        """Find a program on the image's PATH."""
        folders = self.image.variables.get("PATH", USUAL_PATH).split(":")
        return next(filter(self.is_file, (f"{f.strip('/')}/{name}" for f in folders)), None)

    @property
    def python(self) -> str | None:
        """The version of the image's `python3`, such as 3.12, if its real name shows it."""
        program = self.program("python3")
        named = program and re.search(r"/python(3\.\d+)$", self.real(program))
        return named[1] if named else None


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that hold a path, the nearest first. The root is not among them."""
    while path := path.rpartition("/")[0]:
        yield path


def _write_copies(content: IO[bytes], paths: set[Path], executable: bool) -> None:
    first, *others = paths
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    with first.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
    first.chmod(0o755 if executable else 0o644)
    for path in others:
        shutil.copy(first, path)
