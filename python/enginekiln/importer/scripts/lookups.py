"""Reads a script's trace for the packages and files that it looked for, and did not find.

Many scripts edit a file only if it exists, and say nothing if it does not.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from enginekiln.engines.engine import Role
from enginekiln.importer.paths import KNOWN_MODULES
from enginekiln.importer.scripts.engine_copy import EngineCopy
from enginekiln.importer.scripts.layouts import EnginePlace
from enginekiln.importer.scripts.site_packages import SitePackages
from enginekiln.importer.scripts.trace import Access


class Lookups(NamedTuple):
    """What one run of a script looked for, beyond the files that it was given."""

    missed: set[str]  # The top-level modules whose files a script looked for in vain.
    maybe: set[str]  # Names that it has made or tested, which count if a package has them.
    sources: list[str]  # The native sources that it looked for, in a base that has none.
    unreached: list[str]  # The engine's files that it looked for only where they are not.


def lookups_in(
    accesses: Sequence[Access], places: Sequence[EnginePlace], site: SitePackages
) -> Lookups:
    """Classify the paths that a script has used. Call this before its edits are undone."""
    copy, owners = site.engine_copy, site.owners()
    engine, accesses = copy.tree.source.engine, [a for a in accesses if not a.is_a_probe]
    found = Lookups(set(), set(), [], _unreached(accesses, places, copy))
    starts = {f"{place.path}/" for place in places if not place.is_package}
    paths = {access.path for access in accesses}
    for name in sorted({p.removeprefix(at) for p in paths for at in starts if p.startswith(at)}):
        top = name.partition("/")[0]
        # A script that takes site-packages for the engine's own folder misses the engine's files.
        if top in owners or os.path.lexists(copy.folder / engine.package / name):
            continue
        is_absent = not os.path.lexists(copy.folder / top)
        if name.startswith((*engine.native, *engine.other_devices)):
            found.sources.extend([name] if is_absent else [])
        elif engine.role(f"{top}/") is Role.UNKNOWN and top.isidentifier() and top[0] != "_":
            is_module = "/" in name or top in KNOWN_MODULES
            (found.missed if is_module and is_absent else found.maybe).add(top)
    return found


def _unreached(
    accesses: Sequence[Access], places: Sequence[EnginePlace], copy: EngineCopy
) -> list[str]:
    """List the engine's files that a script missed at some path, and found at no other."""
    package = copy.tree.source.engine.package
    folders = [f"{p.path}/" if p.is_package else f"{p.path}/{package}/" for p in places]
    missed, reached = set(), set()
    for path, error in {(access.path, access.error) for access in accesses}:
        inside = {path.removeprefix(folder) for folder in folders if path.startswith(folder)}
        reached |= {f"{package}/{name}" for name in inside}
        if error == "ENOENT" and f"/{package}/" in path:
            missed.add(f"{package}/{path.rpartition(f'/{package}/')[2]}")
    return sorted((missed & copy.paths.keys()) - reached)
