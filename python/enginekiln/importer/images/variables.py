"""Takes an image's environment variables for the lane's image."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping

from enginekiln.base.private_files import is_secret_setting
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import SECRET, Difference

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# Variables with which a base image describes its own system, toolkit or Python.
_OF_THE_SYSTEM = re.compile(
    r"NV_\w+|NVARCH|NVIDIA_(REQUIRE_\w+|PRODUCT_NAME)|(CUDA|NCCL|PYTHON)_(VERSION|SHA256)"
    r"|CUDA_(HOME|PATH)|LIBRARY_PATH|GPG_KEY|HOME"
)
_OF_ITS_PYTHON = ("PYTHONHOME", "VIRTUAL_ENV", "CONDA_PREFIX")


class VariableImport:
    """Compares the image's variables with those of the lane's image."""

    def __init__(self, image: BuiltImage, files: Collection[str], has_own_system: bool) -> None:
        """`files` are the paths that the lane takes. With `has_own_system` it has no base image."""
        self._image, self._files, self._has_own_system = image, files, has_own_system
        self._theirs = image.files.image.variables

    def missing_from(self, ours: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that the lane must declare, given those that its image has now."""
        wanted = {
            name: self._search_path(name, ours[name]) if self._is_joined(name) else value
            for name, value in self._theirs.items()
            if value != ours.get(name) and not self._reason_to_leave(name, value)
        }
        return {name: value for name, value in wanted.items() if value != f"${name}"}

    def differences(self, ours: Mapping[str, str]) -> Iterator[Difference]:
        """List the variables that the lane's finished image does not have."""
        for name, value in self._theirs.items():
            if self._is_joined(name):
                lacking = [x for x in value.split(":") if x not in ("", *ours[name].split(":"))]
                how = f"ours lacks {':'.join(lacking)}" if lacking else ""
            elif value != ours.get(name):
                other = f"it is {value!r}, and ours is {ours.get(name)!r}"
                how = self._reason_to_leave(name, value) or other
            else:
                continue
            is_own = self._image.history.assigns("ENV", name) or how == SECRET
            if how:
                yield Difference("setting", f"the variable {name}", how, in_base=not is_own)

    def _is_joined(self, name: str) -> bool:
        """Say whether a variable is a search path that must keep our own folders."""
        return self._has_own_system and name in _SEARCH_PATHS

    def _search_path(self, name: str, ours: str) -> str:
        """Add to our search path the folders that a step added, or that hold a taken file."""
        is_set = self._image.history.assigns("ENV", name)
        folders = {posixpath.dirname(path) for path in self._files}
        entries = [
            f"${name}" if entry in ours.split(":") else entry
            for entry in filter(None, self._theirs[name].split(":"))
            if is_set or entry in ours.split(":") or entry.rstrip("/") in folders
        ]
        return ":".join(dict.fromkeys([*entries, f"${name}"]))

    def _reason_to_leave(self, name: str, value: str) -> str:
        if is_secret_setting(name, value):
            return SECRET
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.A):
            return "a lane cannot set a variable with such a name"
        if not self._has_own_system or name in _SEARCH_PATHS:
            return ""
        if name in _OF_ITS_PYTHON:
            return "it describes the image's Python, and the lane's image has its own"
        if _OF_THE_SYSTEM.fullmatch(name) and not self._image.history.assigns("ENV", name):
            return "it describes the base image's system"
        # As for CUDA_HOME, a path that leads nowhere would be worse than our own default.
        is_systems = re.match(r"/(usr|lib)/", value) and self._image.files.node(value)
        if is_systems and not any(are_nested(value.rstrip("/"), path) for path in self._files):
            return f"it names {value}, which the lane's image does not have"
        return ""


def are_nested(one: str, other: str) -> bool:
    """Say whether two paths are the same, or one lies below the other."""
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")
