"""Adds a recording to its recipe's lock, in place of any earlier one for the same GPU."""

from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.locking import exclusive_folder
from enginekiln.lanes import recordings
from enginekiln.lanes.recipe import Recipe
from enginekiln.lanes.recordings import Recording


def merged(earlier: list[Recording], new: Recording) -> list[Recording]:
    """Return a lock's recordings with a new one."""
    same = [each for each in earlier if (each.arch, each.cpu) == (new.arch, new.cpu)]
    # The launch had the machine code of what was recorded before, so the driver compiled none.
    ptx = {piece for each in (new, *same) for piece in each.ptx}
    others = [each for each in earlier if (each.gpu, each.cpu) != (new.gpu, new.cpu)]
    return [*others, new._replace(ptx=tuple(sorted(ptx)))]


def save(recipe: Recipe, new: Recording, folder: Path) -> list[Path]:
    """Copy the kernel cache from `folder` to the recipe, pin it, and return both files' paths."""
    lock, cache = recordings.lock_path(recipe), recipe.path.with_name(new.file)
    with exclusive_folder(recipe.path.parent), atomic.uninterrupted():
        kept = merged(earlier := recordings.read_recordings(recipe), new)
        # In this order, the lock never pins a file that is not there.
        atomic.write_bytes(cache, (folder / new.file).read_bytes())
        atomic.write_bytes(lock, recordings.render(kept))
        for file in {each.file for each in earlier} - {each.file for each in kept}:
            recipe.path.with_name(file).unlink(missing_ok=True)
    return [lock, cache]
