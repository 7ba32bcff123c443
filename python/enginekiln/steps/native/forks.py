"""Refuses a fork or a commit whose own native changes cannot all reach its wheel."""

import posixpath
import re
from collections.abc import Iterator

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import abridged
from enginekiln.gpu.elf import is_library
from enginekiln.patches.patching import PatchedTree
from enginekiln.steps.native.changes import NativeChanges, library_path
from enginekiln.steps.native.cmake import EXTERNAL
from enginekiln.steps.native.headers import TORCH_FIXES


def require_compilable(changes: NativeChanges, tree: PatchedTree) -> None:
    """Raise with each cause. A file that a patch changes too is refused with that patch."""
    if tree.source.compiled_from and (causes := list(_causes(changes, tree))):
        raise InputError(
            f"the source tree of {tree.source} cannot use the binaries that it was given:"
            + "".join(f"\n  {cause}." for cause in abridged(causes))
            + "\nGive --binaries a nightly or a release that has these changes already."
        )


def _causes(changes: NativeChanges, tree: PatchedTree) -> Iterator[str]:
    old, new = changes.stock.extensions.keys(), changes.patched.extensions.keys()
    yield from (f"It adds the extension {name}" for name in sorted(new - old))
    for name in sorted(old - new):
        if library_path(tree.source, changes.stock, name):
            yield f"It removes the extension {name}"
    unknown = next(_unknown_libraries(changes, tree), "")
    for path in tree.source.compiled_from:
        if path in tree.changes or path not in changes.refusals:
            continue
        if path in changes.blocked:
            yield f"{path} goes into {changes.blocked[path]}"
        elif path.startswith(TORCH_FIXES):
            yield f"{path} changes the headers of torch for every source"
        # Unlike a patch, a fork may well change a file that no CUDA build reads.
        elif unknown and path not in changes.unused:
            yield f"{path} may go into {unknown}, which the build files do not describe"


def _unknown_libraries(changes: NativeChanges, tree: PatchedTree) -> Iterator[str]:
    """Yield the wheel's libraries of which we cannot tell the sources."""
    base = tree.source
    described = {extension.path for extension in changes.extensions}
    external = b"".join(d for p, d in changes.stock.written.items() if p.startswith(EXTERNAL))
    for name in sorted(set(filter(is_library, base.wheel.names)) - described):
        module = posixpath.basename(name).partition(".")[0]
        is_optional = any(re.fullmatch(part.members, name) for part in base.engine.optional)
        if not (is_optional or module.encode() in external):
            yield name
