"""Notices when a file that goes into a build is saved, for `serve --watch`."""

import time
from contextlib import suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.lanes.image_settings import settings_path
from enginekiln.lanes.specs import Spec
from enginekiln.workspace.edits import unexported_edits

# An editor, or git, writes in several steps. A change counts once all has been still for this long.
_SETTLE_SECONDS = 0.1


class Watcher:
    """Watches a SPEC's lock, recipe, series and work trees. git finds the edits in a work tree."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._seen = self._look()

    def _look(self) -> dict[object, object]:
        spec, found = self._spec, dict[object, object]()
        paths: list[Path] = list(spec.patches.rglob("[!.]*")) if spec.patches else []
        if spec.recipe:  # With the files beside it, such as its kernel cache's.
            paths += spec.recipe.path.parent.glob(f"{spec.name}.*")
        if spec.lane:
            paths += (spec.lane.path, settings_path(spec.lane.root, spec.lane.name))
            with suppress(InputError, OSError):  # The build reports a work tree that is broken.
                for edits in unexported_edits(spec.lane):
                    found[edits.series.name] = edits.series.tree.head
                    paths += (edits.series.tree.folder / file for file in edits.files)
        for path in (path for path in paths if not path.is_dir()):
            found[path] = None
            with suppress(OSError):
                found[path] = (status := path.stat()).st_ctime_ns, status.st_size
        return found

    def has_changed(self) -> bool:
        """Say whether anything has changed since the last time that this was true."""
        before = self._seen
        while (now := self._look()) != self._seen:
            self._seen = now
            time.sleep(_SETTLE_SECONDS)
        return self._seen != before
