"""The files that an image's layers add up to. No link is ever followed on this machine."""

import posixpath
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from enginekiln.oci import blobs
from enginekiln.oci.image import Image
from enginekiln.oci.listing import FILE, FOLDER, HARD_LINK, LINK, Item, items_of, members

WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_MOST_LINKS = 40  # As in Linux.
_IMPLIED = Item("", FOLDER, 0o755, (0, 0), "")


class Node(NamedTuple):
    item: Item
    place: tuple[int, int]  # The numbers of its layer, and of its member there.
    children: dict[str, "Node"]


class Filesystem:
    """Paths have no slash at either end."""

    def __init__(self, image: Image) -> None:
        self.image, self._root = image, Node(_IMPLIED, (0, 0), {})
        for number, layer in enumerate(image.layers):
            self._apply(number, items_of(layer, image))

    def _apply(self, layer: int, items: list[Item]) -> None:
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
                folder, parent = own_folder, self._made(own_folder)
            earlier = parent.children.get(name)
            kept = earlier.children if earlier and item.kind == FOLDER else {}
            node = (
                self.node(item.detail)
                if item.kind == HARD_LINK
                else Node(item, (layer, number), kept)
            )
            if not node or (item.kind == HARD_LINK and node.item.kind == FOLDER):
                raise blobs.damaged(self.image.name, f"{item.name} is a hard link to no file")
            parent.children[name] = node

    def _made(self, folder: str) -> Node:
        node = self._root
        for part in filter(None, self.real(folder).split("/")):
            node = node.children.setdefault(part, Node(_IMPLIED, (0, 0), {}))
        return node

    def _followed(self, path: str) -> list[tuple[str, Node | None]]:
        waiting, links = path.split("/")[::-1], 0
        way: list[tuple[str, Node | None]] = [("", self._root)]
        while waiting:
            part, here = waiting.pop(), way[-1][1]
            node = here and here.children.get(part)
            if part == "..":
                way = way[:-1] or way
            elif node and node.item.kind == LINK and (links := links + 1) <= _MOST_LINKS:
                way = way[:1] if node.item.detail.startswith("/") else way
                waiting += node.item.detail.split("/")[::-1]
            elif part not in ("", "."):
                way.append((part, node))
        return way

    def real(self, path: str) -> str:
        """As a container would resolve it. It need not exist."""
        return "/".join(part for part, _ in self._followed(path)[1:])

    def node(self, path: str) -> Node | None:
        return self._followed(path)[-1][1]

    def is_file(self, path: str) -> bool:
        return bool((node := self.node(path)) and node.item.kind == FILE)

    def walk(self, folder: str = "") -> Iterator[tuple[str, Node]]:
        """All that is below it, without following links there."""
        waiting = [(folder, top)] if (top := self.node(folder)) else []
        while waiting:
            path, node = waiting.pop()
            found = [(posixpath.join(path, n), child) for n, child in node.children.items()]
            waiting += (pair for pair in found if pair[1].children)
            yield from found

    def extract(self, paths: Iterable[str], root: Path) -> None:
        """Those that are files, or links to files, each as a file of its own."""
        wanted: dict[int, dict[int, list[Path]]] = {}
        for path in paths:
            if (node := self.node(path)) and node.item.kind == FILE:
                out = root / posixpath.normpath(f"/{path}").lstrip("/")
                wanted.setdefault(node.place[0], {}).setdefault(node.place[1], []).append(out)
        for layer, outs in wanted.items():
            for number, (member, content) in enumerate(
                members(self.image.layers[layer], self.image)
            ):
                for out in dict.fromkeys(outs.get(number, ())):
                    assert content
                    out.parent.mkdir(parents=True, exist_ok=True)
                    if out == outs[number][0]:
                        with out.open("wb") as file:
                            shutil.copyfileobj(content, file, 1 << 20)
                    else:
                        shutil.copyfile(outs[number][0], out)
                    out.chmod(0o755 if member.mode & 0o100 else 0o644)
                if outs.pop(number, None) and not outs:
                    break

    def program(self, name: str) -> str | None:
        """The first on the image's PATH."""
        folders = self.image.variables.get("PATH", USUAL_PATH).split(":")
        return next(filter(self.is_file, (f"{f.strip('/')}/{name}" for f in folders)), None)

    @property
    def python(self) -> str | None:
        """The version of that `python3`, if its real name tells."""
        program = self.program("python3")
        named = program and re.search(r"/python(3\.\d+)$", self.real(program))
        return named[1] if named else None
