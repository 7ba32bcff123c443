"""Turns what each layer does to the engine's files, and to other packages', into patches."""

import ast
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.engines.engine import SITE, Role
from enginekiln.engines.source import File
from enginekiln.gpu.elf import is_library
from enginekiln.importer.draft_series import DraftSeries
from enginekiln.importer.ignored_files import backups
from enginekiln.importer.images.built_image import BuiltImage, is_built_from_source
from enginekiln.importer.images.report import Report
from enginekiln.importer.images.runtime import Provided, is_same_release
from enginekiln.importer.storable import (
    MAX_FILE_BYTES,
    NAMED_LIKE_A_SECRET,
    added_secret,
    has_private_name,
)
from enginekiln.lanes.lane import Lane
from enginekiln.lanes.releases import open_release
from enginekiln.oci.filesystem import Filesystem, Node
from enginekiln.patches.patching import Files
from enginekiln.patches.series import companion_folders

BACKUP = "it is a backup"


class Edit(NamedTuple):
    """A file that the image has otherwise than the package's wheel."""

    package: str
    name: str  # In the wheel.
    path: str  # In the image.


class PatchImport:
    """Holds a draft of the series of each package that the lane or the image changes."""

    def __init__(
        self, image: BuiltImage, lock: Lane, runtime: Mapping[str, Provided], opened: ExitStack
    ) -> None:
        self._image, self._lock, self._runtime, self._opened = image, lock, runtime, opened
        self._engine = image.environment.engine.name
        self.series: dict[str, DraftSeries] = {}
        self.left_out: dict[str, str] = {}  # The reason, for each file that no patch takes.
        for name in (self._engine, *companion_folders(lock.patches)):
            self._series(name)

    def _series(self, name: str) -> DraftSeries:
        if name not in self.series:
            lock, provided = self._lock, self._runtime.get(name)
            release = provided.release() if provided else None
            if not release:
                raise InputError(f"the image has no {name}. Remove its series from {lock.patches}.")
            folder = companion_folders(lock.patches).get(name, lock.patches / name)
            source = self._opened.enter_context(open_release(release))
            folder = lock.patches if name == self._engine else folder
            self.series[name] = DraftSeries(release, source, folder, lock.target)
        return self.series[name]

    def add_patches(self, report: Report) -> None:
        """Add one patch for each layer and package."""
        files, edits = self._image.files, sorted(filter(self._may_be_patched, self._edits()))
        if not edits:
            return
        stages = Filesystem.after_each_layer(files.image)
        by_layer = [[stage.file(edit.path) for edit in edits] for stage in stages]
        versions = dict(zip(edits, zip(*by_layer, strict=True), strict=True))
        starts = {edit: self._first_layer(edit, versions[edit]) for edit in edits}
        nodes = (node for edit in edits for node in versions[edit][starts[edit] :])
        contents = files.contents(
            node for node in nodes if node and node.item.size <= MAX_FILE_BYTES
        )
        for package in sorted({edit.package for edit in edits}):
            series = self._series(package)
            own = [edit for edit in edits if edit.package == package]
            own = self._storable(series, own, contents)
            for layer in range(len(by_layer)):
                nodes_now = {edit: versions[edit][layer] for edit in own if starts[edit] <= layer}
                if after := self._changes(series, nodes_now, contents):
                    self.add(series, after, layer, report)

    def add(self, series: DraftSeries, after: Files, layer: int, report: Report) -> None:
        """Add a patch, and name it after the step that made this layer."""
        step, engine = self._image.history.step_of(layer), series.tree.source.engine
        title = step.title(after, engine.package)
        origin = f"step {step.number} of the image {self._image.files.image.sha256[:16]}"
        header = f"{title.capitalize()}\n\nImported from {origin}, on {series.release}."
        header += f"\n\n    {step.text}" if step.text else ""
        source = f"the patch of step {step.number}"
        report.of_layer(layer).patches.append(series.add(after, title, header, source, force=True))

    def _edits(self) -> Iterator[Edit]:
        """Yield the files that the image changes, adds or lacks."""
        image, theirs = self._image, self._image.environment
        ours = defaultdict(set)  # Several wheels may hold one file.
        for provided in self._runtime.values():
            for name, sha256 in (provided.files or {}).items():
                ours[name].add(sha256)
        for name, file in theirs.files.items():
            if file.sha256 in ours[name]:
                continue
            if self._is_comparable(file.owner):
                yield Edit(file.owner, name, file.path)
            elif not (file.owner or file.is_the_systems or image.is_bases(file.path)):
                # A module beside the engine goes into the engine's wheel.
                yield from () if ours[name] else [Edit(self._engine, name, file.path)]
        for package in filter(self._is_comparable, self._runtime):
            for name in (self._runtime[package].files or {}).keys() - theirs.files.keys():
                yield Edit(package, name, theirs.path_of(package, name))

    def _is_comparable(self, name: str) -> bool:
        theirs, ours = self._image.environment.packages.get(name), self._runtime.get(name)
        is_same = theirs and ours and is_same_release(theirs.version, ours.version)
        return name == self._engine or bool(is_same)

    def _may_be_patched(self, edit: Edit) -> bool:
        """Say whether a difference is an edit, and not the result of another build."""
        theirs, ours = self._image.environment, self._runtime[edit.package]
        package, sha256 = theirs.packages[edit.package], theirs.sha256_of(edit.name)
        if is_library(edit.name):
            return False
        if edit.package != self._engine:
            is_same_build = (package.version, package.build) == (ours.version, ours.build)
            if not is_same_build and sha256 == package.recorded.get(edit.name):
                return False
        elif is_built_from_source(package) and self._is_from_packaging(edit):
            return False
        series = self._series(edit.package)
        return series.tree.source.engine.role(_tree_path(series, edit)) is Role.SHIPPED

    def _is_from_packaging(self, edit: Edit) -> bool:
        """Say whether a file differs only because upstream's packaging adds it or leaves it out."""
        source, file = self._series(edit.package).tree.source, self._image.files.file(edit.path)
        if edit.name.endswith(source.engine.generated):
            return True
        if not file:  # Deleting is an edit only if the checkout or the install had the file.
            return self._image.is_bases(edit.path) and not source.has_in_sdist(edit.name)
        is_document = edit.name.endswith(".md") or "/." in edit.name
        return edit.name not in source.wheel and (is_document or source.has_in_sdist(edit.name))

    def _first_layer(self, edit: Edit, versions: tuple[Node | None, ...]) -> int:
        """Return the first layer whose change to a file the series does not have yet."""
        series = self._series(edit.package)
        path = _tree_path(series, edit)
        current, stock = (_sha256(tree.get(path)) for tree in (series.tree, series.tree.source))
        hashes = [node and node.item.sha256 for node in versions]
        if current in hashes and (current or current == stock or stock in hashes):
            return len(hashes) - hashes[::-1].index(current)
        if current == stock:
            return self._image.environment.packages[edit.package].layer
        raise InputError(
            f"the image and the series in {series.folder} change {edit.name} in different ways. "
            "Import the image into a lane that has no patches, and add your own afterwards."
        )

    def _storable(
        self, series: DraftSeries, edits: list[Edit], contents: Mapping[str, bytes]
    ) -> list[Edit]:
        """Return the edits whose final result a patch can hold, and note why the others are not."""

        def before(name: str) -> bytes | None:
            file = series.tree.get(series.tree.source.engine.tree_path(SITE + name))
            return file and file.data

        final = {edit.name: self._image.files.file(edit.path) for edit in edits}
        read = {name: contents.get(node.item.sha256) for name, node in final.items() if node}
        written = {name: data for name, data in read.items() if data is not None}
        reasons = dict.fromkeys(backups(written, before), BACKUP)
        for name in final.keys() - reasons.keys():
            old, new = before(name), written.get(name)
            if (node := final[name]) and node.item.size > MAX_FILE_BYTES:
                reasons[name] = "it is too large for a patch"
            elif b"\0" in (old or b"") or b"\0" in (new or b""):
                reasons[name] = "a patch cannot hold a binary file"
            elif old is None and not name.endswith(".py") and has_private_name(name):
                reasons[name] = f"it is {NAMED_LIKE_A_SECRET}"
            elif secret := added_secret(name, old, new):
                raise InputError(
                    f"the image's {name} {secret}, which a patch would store. Read it from a "
                    "variable instead, and build the image again."
                )
        self.left_out |= reasons
        return [edit for edit in edits if edit.name not in reasons]

    def _changes(
        self, series: DraftSeries, nodes: Mapping[Edit, Node | None], contents: Mapping[str, bytes]
    ) -> Files:
        """Return what one layer changes, or nothing if only a later layer makes that valid."""
        after: Files = {}
        for edit, node in nodes.items():
            old = series.tree.get(path := _tree_path(series, edit))
            if (sha256 := node and node.item.sha256) == _sha256(old):
                continue
            data = contents.get(sha256) if sha256 else None
            is_final = sha256 == self._image.environment.sha256_of(edit.name)
            if not (is_final or _is_valid(edit.name, old.data if old else None, data)):
                return {}
            is_executable = old.executable if old else bool(node and node.item.mode & 0o100)
            after[path] = None if data is None else File(data, is_executable)
        return after


def _tree_path(series: DraftSeries, edit: Edit) -> str:
    return series.tree.source.engine.tree_path(SITE + edit.name)


def _sha256(file: File | None) -> str | None:
    return hashlib.sha256(file.data).hexdigest() if file else None


def _is_valid(name: str, old: bytes | None, new: bytes | None) -> bool:
    """Say whether a patch may leave a file like this until the next one."""
    if new is None or b"\0" in new or added_secret(name, old, new):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(new if name.endswith(".py") else "")
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True
