"""Reads a script's trace for what it wanted of site-packages, beyond the packages that are there.

Many scripts edit Triton or AITER too, and say nothing if they do not find them.
"""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from enginekiln.engines.engine import Role
from enginekiln.importer.paths import MODULES, by_module
from enginekiln.importer.scripts.layouts import EnginePlace
from enginekiln.importer.scripts.site_packages import SitePackages
from enginekiln.importer.scripts.trace import Access


class Lookups(NamedTuple):
    missed: set[str]  # The top-level modules whose files a script looked for in vain.
    maybe: set[str]  # Names that it has made or tested, which count if a package has them.
    sources: list[str]  # The native sources that it looked for, in a base that has none.


def lookups_in(
    accesses: Iterable[Access], places: Sequence[EnginePlace], site: SitePackages
) -> Lookups:
    """Sort the paths that a script has used. Call this before its edits are undone."""
    copy, owners = site.engine_copy, site.owners()
    engine, found = copy.tree.source.engine, Lookups(set(), set(), [])
    starts = [f"{place.path}/" for place in places if not place.is_package]
    paths = dict.fromkeys(access.path for access in accesses if not access.is_a_probe)
    for name in (p.removeprefix(start) for p in paths for start in starts if p.startswith(start)):
        top, role = name.partition("/")[0], engine.role(name)
        # A script that takes site-packages for the engine's own folder misses the engine's files.
        if top in owners or os.path.lexists(copy.folder / engine.package / name):
            continue
        if role is Role.UNKNOWN and top.isidentifier() and not top.startswith("_"):
            is_module = "/" in name or top in by_module(MODULES)
            is_missed = is_module and not os.path.lexists(copy.folder / top)
            (found.missed if is_missed else found.maybe).add(top)
        elif role in (Role.NATIVE, Role.OTHER_DEVICE) and not os.path.lexists(copy.folder / name):
            found.sources.extend([] if copy.tree.source.sdist else [name])
    return found
