"""Takes the files that an image's steps put outside its Python packages, for the lane's image."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from enginekiln.base.private_files import secret_in_file
from enginekiln.base.text import decode
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import Difference, Report
from enginekiln.importer.images.system_packages import SystemPackages
from enginekiln.importer.storable import NAMED_LIKE_A_SECRET, has_private_name, too_large
from enginekiln.lanes.image_settings import ImageFile, default_mode
from enginekiln.oci.filesystem import Filesystem, Node, folders_above
from enginekiln.oci.listing import FILE, FOLDER, LINK

# What a build leaves behind, and a running server has no use for.
_LEFTOVERS = re.compile(
    r"(tmp|run|dev|proc|sys|var/(tmp|cache|log|run|lib/(apt|dpkg|systemd|ucf|pam)))(/|$)"
    r"|(root|home/[^/]+)/(\.cache(/(pip|uv|ccache)(/|$)|$)|\.(bash_logout|bashrc|profile|wget-hsts)$)"
    r"|etc/(ld\.so\.cache|hostname|hosts|resolv\.conf|mtab|mailcap|\.pwd\.lock|alternatives/.*)$"
    r"|etc/(passwd|group|g?shadow|sub[ug]id)-?$|var/(spool/)?mail/"
    r"|(.*/)?(__pycache__|\.git\w*|\.dockerignore|[^/]*\.egg-info)(/|$)"
)
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.}$)-])(?:/[\w.@+-]+)+")


def paths_in(texts: Iterable[str]) -> set[str]:
    """Return the absolute paths that settings or scripts spell out."""
    return {posixpath.normpath(path) for text in texts for path in _ABSOLUTE_PATH.findall(text)}


class FileImport:
    """Chooses the files, and lists each one that the lane does not get as a difference."""

    def __init__(self, image: BuiltImage, system: SystemPackages, report: Report) -> None:
        self._image, self._system, self._report = image, system, report
        self.taken: dict[str, ImageFile] = {}  # By absolute path.

    def take(self, named: Collection[str], source: str | None, own_wheels: Collection[str]) -> None:
        """Take the steps' files, and the `named` ones that the image's settings refer to.

        `source` is the engine's checkout, and `own_wheels` are the packages that were repacked.
        """
        image, by_layer = self._image, defaultdict[int, dict[str, Node]](dict)
        named = {image.files.real(path) for path in named}
        folders, prefixes = self._package_folders(), self._python_prefixes()
        recorded = self._recorded(own_wheels)
        for path, node in image.files.walk():
            if not self._is_added_by_a_step(path, node) or path.startswith(folders):
                continue
            # What is put into the checkout or the environment after the install is the user's.
            is_early = node.layer <= image.engine.layer
            is_source = is_early and source and path.startswith(f"{source}/")
            is_python = is_early and path.startswith(prefixes)
            is_installed = is_python or recorded.get(path) in ("", node.item.sha256)
            is_leftover = is_source or _LEFTOVERS.match(path)
            if not is_installed and (path in named or not is_leftover):
                by_layer[node.layer][path] = node
        for layer, nodes in sorted(by_layer.items()):
            if layer < image.history.base_layers:
                others = [path for path in nodes.keys() - named if nodes.pop(path).item.size]
                self._leave(others, "only the image has it", in_base=True)
            self._store(self._without_large_files(nodes, named), named)
        self._take_folders()

    def _is_added_by_a_step(self, path: str, node: Node) -> bool:
        """Say whether a step made this file, link or empty folder, or the base copied it in."""
        image, item = self._image, node.item
        if node.children or item.kind not in (FILE, LINK, FOLDER):
            return False
        if node.layer < image.history.base_layers:
            return node.layer > 0 and image.history.step_of(node.layer).is_a_copy
        before = image.base.entry(path)
        is_same = before and before.item[1:] == item[1:]
        return not (
            is_same or (before and item.kind == FOLDER) or self._system.has(path, node.layer)
        )

    def _package_folders(self) -> tuple[str, ...]:
        """List the folders whose files are compared as those of Python packages."""
        environment = self._image.environment
        return tuple(f"{folder}/" for folder in (*environment.sites, *environment.checkouts))

    def _python_prefixes(self) -> tuple[str, ...]:
        """List the folders that hold only the engine's Python, such as a virtual environment."""
        files, site = self._image.files, self._image.environment.engine.site
        prefix = re.sub(r"/lib(64)?/python[^/]*/\w+-packages$", "", site)
        interpreter = files.real(f"{prefix}/bin/python3")
        found = {prefix, posixpath.dirname(posixpath.dirname(interpreter))} - {
            "",
            "usr",
            "usr/local",
        }
        return tuple(f"{folder}/" for folder in found if not folder.endswith("/.local"))

    def _recorded(self, own_wheels: Collection[str]) -> dict[str, str]:
        """Return the hash of each file that a wheel installs outside its site folder."""
        files, found = self._image.files, {}
        for name, package in self._image.environment.packages.items():
            entry_points = files.text(f"{package.installed.dist_info}/entry_points.txt")
            launchers = re.findall(r"(?m)^([\w.-]+) *=", entry_points)
            for path in (path for path in package.recorded if path.startswith("../")):
                # A repacked wheel has only what is inside the site folder.
                if name not in own_wheels or posixpath.basename(path) in launchers:
                    found[files.real(f"{package.installed.site}/{path}")] = package.recorded[path]
        return found

    def _without_large_files(
        self, nodes: dict[str, Node], named: Collection[str]
    ) -> dict[str, Node]:
        """Leave out what is too large for a repository, such as a model's weights."""
        reasons = too_large({path: node.item.size for path, node in nodes.items()}, named)
        for path in sorted(reasons):
            self._leave([path], f"{reasons[path]}. Mount it")
        return {path: node for path, node in nodes.items() if path not in reasons}

    def _store(self, nodes: dict[str, Node], named: Collection[str]) -> None:
        contents = self._image.files.contents(n for n in nodes.values() if n.item.kind == FILE)
        for path, node in sorted(nodes.items()):
            item = node.item
            data = contents[item.sha256] if item.kind == FILE else None
            secret = secret_in_file(f"/{path}", data) if data else ""
            if data and has_private_name(path) and path not in named:
                secret = secret or f"is {NAMED_LIKE_A_SECRET}"
            if secret:
                self._leave([path], f"it {secret}, so it is not stored. Mount it")
            elif not path.isprintable():
                self._leave([path], "its name cannot be written in the lane's settings")
            else:
                mode = None if item.kind == LINK else item.mode & 0o7777
                mode = None if data is not None and mode == default_mode(data) else mode
                link = item.detail if item.kind == LINK else ""
                self.taken[f"/{path}"] = ImageFile(data, mode, link, (item.owner[0], item.owner[1]))
                self._report.of_layer(node.layer).files.append(f"/{path}")

    def _take_folders(self) -> None:
        """Keep the owner and mode of each new folder, which decide who may write into it."""
        for folder in {f for path in self.taken for f in folders_above(path)} - self.taken.keys():
            node = self._image.files.node(folder)
            is_usual = node and (node.item.mode & 0o7777, *node.item.owner) == (0o755, 0, 0)
            if node and not is_usual and not self._image.base.node(folder):
                owner = (node.item.owner[0], node.item.owner[1])
                self.taken[folder] = ImageFile(mode=node.item.mode & 0o7777, owner=owner)

    def _leave(self, paths: Collection[str], reason: str, in_base: bool = False) -> None:
        for path in sorted(paths):
            self._report.differences.append(Difference("file", f"/{path}", reason, in_base))

    def texts(self) -> Iterator[str]:
        """Yield the content of each taken text file, and the target of each link."""
        for file in self.taken.values():
            data = file.source if isinstance(file.source, bytes) else b""
            yield file.link or ("" if b"\0" in data else decode(data))

    def list_deletions(self, lanes_base: Filesystem) -> None:
        """List what the steps deleted from the image that the lane is pinned to."""
        files, folders = self._image.files, self._package_folders()
        recorded = {
            lanes_base.real(posixpath.join(path, "../..", row.partition(",")[0]))
            for path, node in lanes_base.walk()
            if path.endswith(".dist-info/RECORD")
            for row in node.item.detail.splitlines()
            if row.startswith("../")
        }
        gone = [
            path
            for path, node in lanes_base.walk()
            if not (node.children or path.startswith(folders) or _LEFTOVERS.match(path))
            and not (path in recorded or files.entry(path))
        ]
        self._leave(gone, "the image deletes it, and a lane cannot")
