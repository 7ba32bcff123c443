"""An import that is run again, as after an interruption, adds its patch only once."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.transaction import write_all
from enginekiln.importer.sources import Source
from enginekiln.patches.series import read_patch_bytes, read_series, read_series_if_any
from enginekiln.patches.series_writer import rewrite


def import_once(source: Source, folder: Path, resumed: bool, into: Callable[[Path], Path]) -> Path:
    """`into` imports `source` into a folder. `resumed` says that a change was just finished."""
    series = read_series_if_any(folder)
    if series and (resumed or _names_file(series[-1].diff.header, source)):
        *earlier, last = series
        # Only its effect can tell: a script may have other arguments now, or other files beside it.
        is_repeat = False
        with tempfile.TemporaryDirectory() as name, suppress(InputError):
            files = {patch.name: (folder / patch.name).read_bytes() for patch in earlier}
            write_all(rewrite(Path(name), files))
            into(Path(name))
            is_repeat = read_series(Path(name))[-1].sha256 == last.sha256
        if is_repeat and resumed:
            return folder / last.name
        if is_repeat:
            raise InputError(
                f"{source} changes nothing more: it is imported already, as {last.source}."
            )
    return into(folder)


def _names_file(header: str, source: Source) -> bool:
    if not source.path.is_file():
        return False
    return hashlib.sha256(read_patch_bytes(source.path, str(source))).hexdigest()[:16] in header
