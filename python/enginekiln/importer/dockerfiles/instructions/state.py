"""The state of a Dockerfile's replay: what all stages share, and what each stage has so far."""

import posixpath
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.errors import InputError
from enginekiln.importer.dockerfiles.base_image import base_image
from enginekiln.importer.dockerfiles.chroot import Chroot, Item
from enginekiln.importer.dockerfiles.instructions.installs import Installs
from enginekiln.importer.dockerfiles.parsing import BuildStage, Dockerfile, Variables
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.rootfs import RootFs
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError
from enginekiln.importer.draft import Draft
from enginekiln.importer.options import ImportOptions
from enginekiln.importer.paths import required_packages
from enginekiln.importer.scripts import sandbox
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.patches.patching import Files

# Each stage that waits for another holds a copy of the engine, and a part of Python's call stack.
_MAX_NESTED_STAGES = 30


@dataclass
class Findings:
    """What earlier tries of a replay have found out about the Dockerfile."""

    sites: dict[int, str] = field(default_factory=dict)  # By the line of an image's FROM.
    companions: dict[int, set[str]] = field(default_factory=dict)  # The modules that a line opens.


class StartAgain(Exception):  # noqa: N818 - it is no error
    """A step has added to the findings, so the replay must start again. The message says why."""


class Edit(NamedTuple):
    """Changes that become one patch for each package."""

    entry: Entry
    changes: Mapping[str, Files]
    title: str


class BuildState:
    """What all stages of one replay share. `replay` is called for a stage that is copied from."""

    def __init__(
        self,
        dockerfile: Dockerfile,
        context: Chroot,
        draft: Draft,
        options: ImportOptions,
        scratch: Path,
        findings: Findings,
        replay: Callable[["StageState"], "StageState"],
    ) -> None:
        self.dockerfile, self.context, self.draft = dockerfile, context, draft
        self.options, self.scratch, self._replay = options, scratch, replay
        self.findings, self.target = findings, dockerfile.target(options.target)
        self.confinement = cache(partial(sandbox.confinement, is_optional=False))
        self.wheels: dict[str, Path] = {}  # The context's wheels that a step can see, by file name.
        self.other_stages: dict[str, StageState] = {}  # Those that were copied from, by name.
        self._nested = 0  # How many stages are waiting for one that they copy from.

    def note_wheel(self, item: Item) -> None:
        """Remember a file of the context if it is a wheel, so that a later install can lock it."""
        if item.real.suffix == ".whl" and not item.real.is_symlink():
            self.wheels[posixpath.basename(item.path) or item.real.name] = item.real

    def other_stage(self, name: str, line: int) -> "StageState | None":
        """Replay, once, the stage that `--from` names on a line. Return None for an image."""
        if not (stage := self.dockerfile.stage_named(name)):
            return None
        if any(step.start_line >= line for step in (stage.start, *stage.steps)):
            raise InputError(f"the stage {name} does not end before this line. Move it up.")
        if stage.name not in self.other_stages:
            if self._nested == _MAX_NESTED_STAGES:
                raise InputError(
                    f"over {_MAX_NESTED_STAGES} stages copy from each other in a row. Merge some."
                )
            self._nested += 1
            self.other_stages[stage.name] = self._replay(StageState(self, stage))
            self._nested -= 1
        return self.other_stages[stage.name]


class StageState:
    """The files, variables and packages of one stage, as far as it has been replayed."""

    def __init__(self, build: BuildState, stage: BuildStage) -> None:
        self.build, self.stage, self.is_target = build, stage, stage is build.target
        draft, options = build.draft, build.options
        self.engine, scratch = draft.source.engine, Path(tempfile.mkdtemp(dir=build.scratch))
        self.python, cpu = draft.spec.target.python, draft.spec.target.cpu
        self._is_targets_image = stage.image == build.target.image
        self._from_line = stage.chain[0].start.start_line
        self.base = base_image(stage.image, draft.spec, self.engine, self._is_targets_image)
        if site := options.site or build.findings.sites.get(self._from_line):
            self.base = self.base.with_engine_in(site)
        self.rootfs = RootFs(scratch, draft.own.start, self.base, cpu, options.limits)
        self.installs = Installs(draft.spec, draft.source, build.wheels, options.force)
        given = options.expanded_variables(self.rootfs.site, self.engine.package)
        of_image = {} if options.force and self.base.variables is None else self.base.variables
        self.variables = Variables(build.dockerfile.escape, given, of_image)
        self.folder, self.shell = self.base.folder, ["/bin/sh", "-c"]
        self.settings = ImageSettings()  # What the instructions have set so far.
        self.entries: dict[int, Entry] = {}
        self.changes: list[Edit] = []
        self.edits: set[int] = set()  # The lines that changed a package.
        self.unfinished: set[int] = set()  # The lines that could not be replayed in full.
        self.incomplete: dict[str, int] = {}  # The files that those wrote, each with its line.
        self.outside: dict[str, Entry] = {}  # The files outside the packages, and who wrote each.
        self.own_paths: set[str] = set()  # The files and new folders that COPY has made.
        self.is_copied_from = False  # Whether another stage copies from this one's site-packages.
        self._stubs: dict[str, str] = {}
        has_run = any(step.name == "RUN" for each in stage.chain for step in each.steps)
        if has_run and (repository := self.base.repository(self.engine)):
            self.rootfs.open(build.confinement(False))
            self.rootfs.make_repository(repository)

    @property
    def has_engine(self) -> bool:
        """Whether SPEC stands for this stage's engine. Another image may have another."""
        return self._is_targets_image or self.base.has_spec or self.installs.has_engine

    @property
    def modules(self) -> dict[str, str]:
        """The name of each installed package other than the engine, by its module."""
        return self.build.draft.modules(self.installs.overrides)

    def base_lacks(self, path: str) -> bool:
        """Say whether the base image is known to have nothing at a path."""
        return bool(self.base.files and not self.base.files.node(path))

    def find_engine_in(self, site: str) -> None:
        """Take a site-packages that a step names to be the engine's, if that was not known yet."""
        if not self.base.is_site_known and site != self.base.site:
            self.build.findings.sites[self._from_line] = site
            raise StartAgain(f"the engine in {site}")

    def wrong_site(self, path: str, site: str) -> InputError:
        """Return the error for a write to a site-packages that does not hold the engine."""
        self.find_engine_in(site)
        what = f"writes {path}, and the engine is in {self.base.checkout or self.base.site}"
        return UnknownEffectError(what, f"If the image has it there instead, add --site {site}")

    def install(self, modules: Collection[str]) -> None:
        """Unpack the real files of each companion among these modules."""
        for module, name in self.modules.items() if modules else ():
            if module in modules:
                series = self.build.draft.companion(name, self.installs.overrides)
                self.rootfs.packages.install(name, series.start)

    def need_companions(self, entry: Entry, modules: set[str]) -> None:
        """Start again if a RUN has looked for the files of a package that was only a stub."""
        known = self.build.findings.companions.setdefault(entry.line, set())
        unpacked = self.rootfs.packages.copies
        stubs = {module for module, name in self.modules.items() if name not in unpacked}
        if new := (modules & stubs) - known:
            known |= new
            raise StartAgain(f"the files of {', '.join(sorted(new))}")

    def prepare(self, entry: Entry, follows_links: bool) -> None:
        """Set the sandbox up for a RUN, with the packages that are installed at this point."""
        self.install(self.build.findings.companions.get(entry.line, ()))
        stubs, sandbox = self._versions(), self.rootfs.open(self.build.confinement(follows_links))
        sandbox.add_stubs({**dict.fromkeys(self._stubs), **stubs})
        self._stubs = stubs

    def _versions(self) -> dict[str, str]:
        """Map each installed package to its version, or to ""."""
        draft, overrides = self.build.draft, self.installs.overrides
        lock = None if overrides else draft.spec.lane
        if overrides and draft.has_lock:
            with suppress(InputError):  # A later line may mend it. If none does, locking says so.
                lock = draft.plan(overrides).lock
        if lock:
            versions = {pin.name: pin.version for pin in lock.runtime}
        else:
            exact = required_packages(draft.source)
            versions = {name: exact.get(name, "") for name in self.modules.values()}
            versions |= {name: text.partition("==")[2] for name, text in overrides.items() if text}
        return versions

    def check_reinstalls(self) -> None:
        """Refuse an install that replaces a package which earlier lines have changed."""
        changed = {name for edit in self.changes for name in edit.changes}
        if self.is_target and (lost := self.installs.reinstalled & changed):
            raise InputError(
                f"it installs or removes {min(lost)}, which undoes the earlier lines' changes to "
                "it. Move it above them, or leave those out with --skip."
            )

    def record(self, entry: Entry, changes: Mapping[str, Files], title: str) -> None:
        """Note an instruction's changes to packages. In the target stage, they become patches."""
        if changes:
            self.edits.add(entry.line)
            self.changes.append(Edit(entry, changes, title))

    def give_up(self, entry: Entry, reason: str) -> None:
        """Leave an instruction to the user."""
        entry.leave(reason)
        self.unfinished.add(entry.line)


def not_in_context(entry: Entry, path: object) -> InputError:
    """Return the error for a path that the build context lacks."""
    return InputError(
        f"the context has no {path}, or .dockerignore hides it. Give --context the folder that "
        f"`docker build` gets. If the engine does not need it, add --skip {entry.line}."
    )
