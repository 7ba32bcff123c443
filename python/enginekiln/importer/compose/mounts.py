"""Puts a service's mounts into the simulated image, and decides which of them the recipe keeps."""

import os
import shutil
from itertools import islice
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.private_files import is_private
from enginekiln.importer.compose.services import Mount
from enginekiln.importer.dockerfiles.chroot import Chroot, Item, joined
from enginekiln.importer.dockerfiles.instructions.copying import put
from enginekiln.importer.dockerfiles.instructions.separate_diffs import stem
from enginekiln.importer.dockerfiles.instructions.state import StageState
from enginekiln.importer.dockerfiles.instructions.unknowns import SCRATCH
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.ignored_files import is_bytecode
from enginekiln.importer.scripts.script_inputs import folders_up_from
from enginekiln.importer.storable import MAX_STEP_FILES, too_large


def replay_mount(state: StageState, entry: Entry, mount: Mount) -> None:
    """Copy a mount over a package, or a small one of the user's project, and leave any other."""
    rootfs, source = state.rootfs, mount.source
    target = rootfs.resolve(mount.target)
    if rootfs.other_site(target) or rootfs.installed_name(target) is not None:
        if not (source and source.exists()):
            what = f"there is no {source}" if source else "it is a volume"
            raise InputError(f"it mounts over an installed package, and {what}. Name its files.")
        state.install({(rootfs.installed_name(target) or "").partition("/")[0]})
        if source.is_dir():  # A mount hides what the folder had.
            shutil.rmtree(rootfs.real(target), ignore_errors=True)
        put(state, entry, _items(source, target, None), stem(target))
        return
    if any(f"{path}/".startswith(f"{target}/") for path in (rootfs.site, state.base.checkout)):
        raise InputError(f"it mounts over {target}, which holds the engine. Name that as SPEC.")
    items = _items(source, target, MAX_STEP_FILES + 1) if source and _is_own(state, source) else []
    # A mount is kept whole or not at all, as mounting the rest would hide the part that is kept.
    is_small = not too_large({item.path: item.real.lstat().st_size for item in items})
    if is_small:
        put(state, entry, items, "")
    # The container may keep its own data in a folder that it can write to.
    is_fixed = (mount.is_read_only or len(items) == 1) and not SCRATCH.match(target)
    if not (is_small and is_fixed and any(not item.is_folder for item in items)):
        entry.leave(f"mount {target} where you start the container")
        for item in items:
            state.outside.pop(item.path, None)


def _is_own(state: StageState, source: Path) -> bool:
    """Say whether a path is a file or a folder of the Compose file's project."""
    folders = folders_up_from(state.build.dockerfile.path.parent.resolve())
    top = folders[-1] if (folders[-1] / ".git").exists() else folders[0]
    real = Path(os.path.realpath(source))
    is_plain = os.path.isfile(real) or os.path.isdir(real)
    return is_plain and real.is_relative_to(top) and not is_private(real.name)


def _items(source: Path, target: str, limit: int | None) -> list[Item]:
    """List a mount's files, less bytecode and hidden files, each with its path in the image."""
    real = source.resolve()
    found = Chroot(real.parent).walk(f"/{real.name}")
    wanted = (item for item in found if not (is_bytecode(item.path) or "/." in f"/{item.path}"))
    return [item._replace(path=joined(target, item.path)) for item in islice(wanted, limit)]
