"""The entry point of an import: locks the series and the lane, and picks the kind of import."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from enginekiln.base import transaction
from enginekiln.base.errors import UsageError
from enginekiln.engines import engine_named
from enginekiln.importer.compose.workflow import import_service
from enginekiln.importer.dockerfiles.workflow import Destination, Imported, import_dockerfile
from enginekiln.importer.draft import Draft
from enginekiln.importer.inputs import open_input
from enginekiln.importer.options import ImportOptions
from enginekiln.importer.single_patch import diff_paths, import_once, import_patches
from enginekiln.lanes.lane import LANES, workspace_root
from enginekiln.lanes.native_sources import with_sources
from enginekiln.lanes.specs import Spec
from enginekiln.pipeline.locking import SpecFor, source_writes


class Importer:
    """Adds patches to the series in `folder`, which defaults to that of SPEC's lane."""

    def __init__(self, read_spec: Callable[[], Spec], folder: Path | None) -> None:
        # Reading a lane would finish an interrupted import too, but without telling us.
        self._resumed = transaction.settle((workspace_root() or Path()) / LANES)
        self._read_spec, self._spec = read_spec, (spec := read_spec())
        lanes_folder = spec.patches if spec.lane and spec.lane.root == workspace_root() else None
        if not (folder := folder or lanes_folder):
            raise UsageError("give --patches the folder of the series to add to")
        self.folder = folder
        self._lane = spec.lane if folder == lanes_folder else None
        # Lock the engine's series for a companion too, as an upgrade changes both releases.
        self._locked = [folder, self._lane.patches] if self._lane else [folder]

    def _current_spec(self) -> Spec:
        """Read a lane again, as another command may have changed it while we waited for a lock."""
        return self._read_spec() if self._spec.lane else self._spec

    def add_patches(self, names: Sequence[str], options: ImportOptions) -> list[Path]:
        """Import the diffs, scripts or overlay folders at some paths or URLs: all, or none."""
        with ExitStack() as stack:
            inputs = [stack.enter_context(open_input(self._address(name))) for name in names]
            paths = {path for given in inputs for path in diff_paths(given)}
            # A diff may need sources that the lane has yet to pin.
            locks = [self._lane.root / LANES] if self._lane and paths else []
            resumed = stack.enter_context(transaction.changing(*locks, *self._locked))
            spec = with_sources(self._current_spec(), paths)
            lane = spec.lane if self._lane else None
            pins = source_writes(lane, spec.release) if lane else {}

            def into(folder: Path) -> list[Path]:
                draft = Draft(spec, folder, None, stack)
                added = import_patches(draft, inputs, options)
                own = pins if added and folder == self.folder else {}
                transaction.write_all(own | draft.patch_writes(options.force))
                return added

            if len(inputs) > 1:
                return into(self.folder)
            return import_once(inputs[0], self.folder, resumed or self._resumed, into)

    def _address(self, name: str) -> str:
        """Take a bare number for one of upstream's pull requests."""
        engine = engine_named(self._spec.release.wheel.name)
        is_number = re.fullmatch("[0-9]+", name) and not Path(name).exists()
        if is_number and engine and engine.repository:
            return f"{engine.repository}/pull/{name}"
        return name

    def add_dockerfile(self, path: Path, options: ImportOptions, spec_for: SpecFor) -> Imported:
        """Import a Dockerfile. If SPEC is a whole lane of this workspace, update its lock too."""
        with self._destination(spec_for) as destination:
            return import_dockerfile(path, destination, options)

    def add_service(self, name: str, options: ImportOptions, spec_for: SpecFor) -> Imported:
        """Import a Compose file's service as a recipe."""
        with self._destination(spec_for) as destination:
            return import_service(name, destination, options)

    @contextmanager
    def _destination(self, spec_for: SpecFor) -> Iterator[Destination]:
        locks = [self._lane.root / LANES] if self._lane and self._spec.is_whole_lane else []
        with transaction.changing(*locks, *self._locked) as resumed:
            spec, resolver = self._current_spec(), spec_for if locks else None
            yield Destination(spec, self.folder, resolver, resumed or self._resumed)
