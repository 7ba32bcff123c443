"""Gives a script the other packages of the runtime: stubs at first, and files if it needs them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginekiln.base.errors import InputError
from enginekiln.base.reporting import say, warn
from enginekiln.importer.draft import Draft
from enginekiln.importer.paths import KNOWN_MODULES, by_module, required_packages
from enginekiln.importer.scripts.container import Container, Result
from enginekiln.importer.scripts.lookups import Lookups
from enginekiln.importer.scripts.site_packages import SitePackages
from enginekiln.pipeline.locking import lock_of


class Companions:
    """Tracks which runtime packages are stubs in a script's sandbox, and which are unpacked."""

    def __init__(
        self, draft: Draft, container: Container, site: SitePackages, script: Path, force: bool
    ) -> None:
        self._draft, self._container, self._site = draft, container, site
        self._script, self._force = script, force
        self._versions: dict[str, str] = {}  # Of each package that is known to be installed.
        self._has_read_lock = False
        self._tried = set(site.copies)
        if draft.spec.lane:
            self._read_lock()
        else:
            self._add_stubs(required_packages(draft.source))

    def _add_stubs(self, versions: Mapping[str, str]) -> None:
        self._versions |= versions
        self._container.add_stubs({n: v for n, v in versions.items() if n not in self._site.copies})

    def add_stubs_for(self, result: Result) -> bool:
        """Add stubs for the whole runtime, if the script asked for a package that has none yet."""
        asked = result.logged("unfound") + result.logged("absent")
        asked += re.findall(r"No package metadata was found for (\S+)", result.output)
        return bool(asked) and self._read_lock("" if self._force else asked[0])

    def _read_lock(self, needed_for: str = "") -> bool:
        """Add a stub for each package of the lock, and say whether that was done just now.

        Without a lane, the lock is resolved first. That may fail, unless it is `needed_for` a name.
        """
        if self._has_read_lock:
            return False
        self._has_read_lock = True
        try:
            lock = lock_of(self._draft.spec, self._draft.own.earlier)
        except InputError as error:
            if not needed_for:
                return False
            raise InputError(
                f"{self._script} asks for {needed_for}, and only the runtime's lock can tell if "
                f"that is installed. If its edits do not depend on that, add --force.\n{error}"
            ) from None
        self._add_stubs({pin.name: pin.version for pin in (lock.release.wheel, *lock.runtime)})
        return True

    def unpack(self, lookups: Sequence[Lookups], has_worked: bool) -> bool:
        """Unpack each package whose files some runs have wanted, and say whether there was one.

        If no run `has_worked`, the script's own error says more than a failure to lock would.
        """
        missed = {module for each in lookups for module in each.missed}
        maybe = {module for each in lookups for module in each.maybe}
        # A script that makes a folder with an unusual name is adding a package of its own.
        unknown = (missed | (maybe & KNOWN_MODULES.keys())) - by_module(self._versions).keys()
        if unknown:
            self._read_lock(min(unknown) if has_worked and not self._force else "")
        known, count = by_module(self._versions), len(self._site.copies)
        for name in sorted({known[module] for module in (missed | maybe) & known.keys()}):
            try:
                self._install(name)
            except InputError as error:
                cause = f"{self._script} works on the files of {name} too"
                if not self._force:
                    raise InputError(f"{cause}: {error}\nTo leave that out, add --force.") from None
                warn(f"{cause}, which is left out: {error}")
        return len(self._site.copies) > count

    def _install(self, name: str) -> None:
        """Put a package's files in the place of its stub, unless that was tried before."""
        if name in self._tried:
            return
        self._tried.add(name)
        if (lane := self._draft.spec.lane) and not self._draft.spec.is_whole_lane:
            raise InputError(f"import it on {lane.name}, which gives each package its patch.")
        say(f"Adding the files of {name}, which {self._script.name} looks for")
        self._site.install(name, self._draft.companion(name, {}).tree)
        self._container.add_stubs({name: None})
