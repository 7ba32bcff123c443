"""What a stage's steps share, and what all stages do."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from enginekiln.base.errors import InputError
from enginekiln.importer.dockerfiles.draft import Draft
from enginekiln.importer.dockerfiles.machine import Machine
from enginekiln.importer.dockerfiles.recipe import (
    BuildStage,
    Instruction,
    Recipe,
    Variables,
    version_in,
)
from enginekiln.importer.dockerfiles.recording import Recorder
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.steps.installs import Installs
from enginekiln.importer.dockerfiles.volume import Volume
from enginekiln.importer.scripts import sandbox
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.patches.patching import Files


class Settings(NamedTuple):
    arguments: dict[str, str]  # For ARG.
    variables: dict[str, str]  # The base image's.
    target: str | None
    context: Path | None
    site: str | None
    skipped: Collection[int]
    limits: sandbox.Limits
    force: bool


class Build:
    def __init__(
        self,
        recipe: Recipe,
        context: Volume,
        draft: Draft,
        settings: Settings,
        scratch: Path,
        replay: Callable[["State"], "State"],
    ) -> None:
        self.recipe, self.context, self.draft = recipe, context, draft
        self.settings, self.scratch, self._replay = settings, scratch, replay
        self.confinement = cache(partial(sandbox.confinement, is_optional=False))
        self.wheels: dict[str, Path] = {}  # Those of the context that a step can see.
        self.sides: dict[str, State] = {}

    def side(self, name: str, user: Instruction) -> "State | None":
        """A stage that another takes files from. None for an image."""
        if not (stage := self.recipe.stage_named(name)):
            return None
        if any(step.start_line >= user.start_line for step in (stage.start, *stage.steps)):
            raise InputError(f"the stage {name} does not end before this line. Move it up.")
        if stage.name not in self.sides:
            self.sides[stage.name] = self._replay(State(self, stage, None))
        return self.sides[stage.name]

    def has_spec(self, image: str) -> bool | None:
        """Whether the image's tag names SPEC's release. None if it names none."""
        source = self.draft.source
        named, own = version_in(image, source.engine.package), Version(source.wheel.name.version)
        return None if named is None else Version(named) == Version(own.public)


class State:
    def __init__(self, build: Build, stage: BuildStage, recorder: Recorder | None) -> None:
        """With no `recorder`, what it does to the engine counts only if it is copied from here."""
        self.build, self.stage, self.recorder = build, stage, recorder
        draft, settings = build.draft, build.settings
        self.engine, scratch = draft.source.engine, Path(tempfile.mkdtemp(dir=build.scratch))
        self.machine = Machine(scratch, draft.own.start, settings.site)
        self.installs = Installs(draft.spec, draft.source, build.wheels, settings.force)
        places = {"{site}": self.machine.site, "{package}": self.machine.package}
        given = dict(settings.variables)
        for word, place in places.items():
            given = {name: value.replace(word, place) for name, value in given.items()}
        self.variables = Variables(build.recipe.escape, {"PATH": USUAL_PATH, **given})
        known = self.engine.image_folders.items()
        self.folder = next((folder for name, folder in known if name in stage.image), "/")
        self.shell = ["/bin/sh", "-c"]
        self.entries: dict[int, Entry] = {}
        # Each by its line.
        self.unfinished: set[int] = set()
        self.unfetched: dict[int, str] = {}  # The text of the steps that could not download.
        self.carried: dict[int, str] = {}  # That of the steps that are carried over.
        self.outside: dict[int, list[str]] = {}  # The files that are put outside the engine.
        self.edits: set[int] = set()
        self.is_taken = False  # Whether another stage copies from its site-packages.

    @property
    def modules(self) -> dict[str, str]:
        return self.build.draft.modules(self.installs.wishes)

    def install(self, modules: Collection[str]) -> None:
        """The companions among them."""
        for module, name in self.modules.items():
            if module in modules:
                series = self.build.draft.companion(name, self.installs.wishes)
                self.machine.install(name, series.start)

    def record(self, entry: Entry, changes: Mapping[str, Files], title: str) -> None:
        self.edits |= {entry.line} if changes else set()
        if self.recorder:
            self.recorder.record(entry, changes, title, self.modules)

    def give_up(self, entry: Entry, reason: str, unfetched: str = "") -> None:
        entry.leave(reason)
        self.unfinished.add(entry.line)
        self.unfetched |= {entry.line: unfetched} if unfetched else {}

    def needs_network(self, entry: Entry, what: str) -> InputError:
        return InputError(
            f"it needs the network to change {self.engine.name} ({what}), and an import has "
            "none. Save what it fetches in the context and COPY that, or import the diff by its "
            f"URL. If it does not change {self.engine.name}, add --skip {entry.line}."
        )


def not_in_context(entry: Entry, path: object) -> InputError:
    return InputError(
        f"the context has no {path}, or .dockerignore hides it. Give --context the folder that "
        f"`docker build` gets. If the engine does not need it, add --skip {entry.line}."
    )
