"""Finds the system packages that an image's steps installed with apt, and their files."""

import posixpath
import re
from collections.abc import Collection, Iterator

from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import Difference
from enginekiln.lanes.system_packages import for_apt
from enginekiln.oci.filesystem import Filesystem, Node

_LISTS = "var/lib/dpkg/info"
# Folders that packages create, but whose other contents are the user's.
_USERS_FOLDER = re.compile(r"(etc|home|mnt|opt|root|srv|usr/local(/.*)?|usr/src|)")
# Where packages' scripts also write.
_GENERATED = re.compile(
    r"usr/(lib|share)/|var/lib/|etc/(systemd/|python3|inputrc)|usr/local/lib/python3[^/]*/\w+-packages$"
)
# What our own system has already.
_OURS = re.compile(
    r"bash|ca-certificates|coreutils|curl|g\+\+|gcc|grep|libgomp1|libnuma1|numactl|sed|tar"
    r"|python3(\.\d+)?(-dev|-venv)?|python-is-python3"
)


class SystemPackages:
    """What the databases of dpkg and apt say about the steps on top of the base."""

    def __init__(self, image: BuiltImage, has_own_system: bool) -> None:
        """With `has_own_system`, the lane's image has no base image."""
        files, self._has_own_system = image.files, has_own_system
        lists, self._bases = _file_lists(files), _file_lists(image.base).keys()
        states = files.text("var/lib/apt/extended_states")
        required = re.findall(r"Package: (\S+)\n(?:.+\n)*?Auto-Installed: 1", states)
        asked = sorted(lists.keys() - {*self._bases, *required})
        self._asked = [name for name in asked if not (has_own_system and _OURS.fullmatch(name))]
        written = [node for node in lists.values() if node.layer >= image.history.base_layers]
        # The command of each layer that ran dpkg.
        self._layers = {n.layer: image.history.step_of(n.layer).arguments for n in written}
        lines = (
            line for node in lists.values() if written for line in node.item.detail.split("\n")
        )
        parts = list(map(posixpath.split, lines))
        real = {folder: files.real(folder) for folder in {folder for folder, _ in parts}}
        self._paths = {posixpath.join(real[folder], name) for folder, name in parts}

    @property
    def requirements(self) -> tuple[str, ...]:
        """The packages of conda-forge that stand for those which the steps asked for."""
        return for_apt(self._asked)[0]

    def differences(self, declared: Collection[str]) -> Iterator[Difference]:
        """List what our image lacks, given the packages that the lane declares."""
        advice = "Add conda-forge's under `packages`, if the server needs it"
        for name in for_apt(self._asked)[1]:
            yield Difference("system", name, f"apt installed it. {advice}")
        names = {re.split(r"[ =<>!~]", requirement)[0] for requirement in declared}
        for name in for_apt(sorted(self._bases))[0] if self._has_own_system else ():
            if name not in names:
                yield Difference("system", name, f"only the image has it. {advice}", in_base=True)

    def has(self, path: str, layer: int) -> bool:
        """Say whether a package brought a file, or its scripts made it among its own files."""
        if layer not in self._layers:
            return False
        folder, command = posixpath.dirname(path), self._layers[layer]
        is_among = folder in self._paths and not _USERS_FOLDER.fullmatch(folder)
        is_named = re.search(rf"/({re.escape(path)}|{re.escape(folder)}/?)(?![\w./-])", command)
        return path in self._paths or bool((is_among or _GENERATED.match(path)) and not is_named)


def _file_lists(files: Filesystem) -> dict[str, Node]:
    """Return dpkg's list of files for each installed package."""
    names = (name for name in files.names_in(_LISTS) if name.endswith(".list"))
    return {
        name.removesuffix(".list").partition(":")[0]: node
        for name in names
        if (node := files.file(f"{_LISTS}/{name}"))
    }
