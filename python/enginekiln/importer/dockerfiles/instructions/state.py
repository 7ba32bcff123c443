"""The state of a Dockerfile's replay: what all stages share, and what each stage has so far."""

import posixpath
import tempfile
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from pathlib import Path

from packaging.version import Version

from enginekiln.base.errors import InputError
from enginekiln.importer.dockerfiles.chroot import Chroot, Item
from enginekiln.importer.dockerfiles.draft import Draft
from enginekiln.importer.dockerfiles.instructions.installs import Installs
from enginekiln.importer.dockerfiles.parsing import BuildStage, Dockerfile, Variables, version_in
from enginekiln.importer.dockerfiles.recording import Recorder
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.rootfs import RootFs
from enginekiln.importer.options import ImportOptions
from enginekiln.importer.paths import required_packages
from enginekiln.importer.scripts import sandbox
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.patches.patching import Files

# Each stage that waits for another holds a copy of the engine, and a part of Python's call stack.
_MAX_NESTED_STAGES = 30


class BuildState:
    """What all stages of one replay share. `replay` is called for a stage that is copied from."""

    def __init__(
        self,
        dockerfile: Dockerfile,
        context: Chroot,
        draft: Draft,
        options: ImportOptions,
        scratch: Path,
        replay: Callable[["StageState"], "StageState"],
    ) -> None:
        self.dockerfile, self.context, self.draft = dockerfile, context, draft
        self.options, self.scratch, self._replay = options, scratch, replay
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
            self.other_stages[stage.name] = self._replay(StageState(self, stage, None))
            self._nested -= 1
        return self.other_stages[stage.name]

    def has_spec(self, image: str) -> bool | None:
        """Say whether an image's tag names SPEC's release. Return None if it names no release."""
        source = self.draft.source
        named, own = version_in(image, source.engine.package), Version(source.wheel.name.version)
        return None if named is None else Version(named) == Version(own.public)


class StageState:
    """The files, variables and packages of one stage, as far as it has been replayed."""

    def __init__(self, build: BuildState, stage: BuildStage, recorder: Recorder | None) -> None:
        """Only the target has a `recorder`. Another stage's changes count if they are copied."""
        self.build, self.stage, self.recorder = build, stage, recorder
        draft, options = build.draft, build.options
        self.engine, scratch = draft.source.engine, Path(tempfile.mkdtemp(dir=build.scratch))
        # A step may install another version, so these stubs do not know theirs.
        stubs = dict.fromkeys(draft.modules({}), "") | required_packages(draft.source)
        self.rootfs = RootFs(scratch, draft.own.start, options.site, stubs)
        self.installs = Installs(draft.spec, draft.source, build.wheels, options.force)
        given = options.expanded_variables(self.rootfs.site, self.engine.package)
        self.variables = Variables(build.dockerfile.escape, {"PATH": USUAL_PATH, **given})
        known = self.engine.image_folders.items()
        # The working folder starts as that of upstream's image.
        self.folder = next((folder for name, folder in known if name in stage.image), "/")
        self.shell = ["/bin/sh", "-c"]
        self.entries: dict[int, Entry] = {}
        # The next five hold instructions by their line numbers.
        self.unfinished: set[int] = set()  # Those that could not be replayed in full.
        self.unfetched: dict[int, str] = {}  # The code of those that could not download.
        self.carried: dict[int, str] = {}  # The code of those that gave a patch or a package.
        self.outside: dict[int, list[str]] = {}  # The files that each put outside the engine.
        self.edits: set[int] = set()  # Those that changed a package.
        self.is_copied_from = False  # Whether another stage copies from this one's site-packages.

    @property
    def failed_downloads(self) -> str:
        """The code of all the instructions that could not download."""
        return "\n".join(self.unfetched.values())

    @property
    def modules(self) -> dict[str, str]:
        """The name of each installed package other than the engine, by its module."""
        return self.build.draft.modules(self.installs.overrides)

    def install(self, modules: Collection[str]) -> None:
        """Unpack the real files of each companion among these modules."""
        for module, name in self.modules.items():
            if module in modules:
                series = self.build.draft.companion(name, self.installs.overrides)
                self.rootfs.install(name, series.start)

    def record(self, entry: Entry, changes: Mapping[str, Files], title: str) -> None:
        """Note an instruction's changes to packages. In the target stage, they become patches."""
        self.edits |= {entry.line} if changes else set()
        if self.recorder:
            self.recorder.record(entry, changes, title, self.modules)

    def give_up(self, entry: Entry, reason: str, unfetched: str = "") -> None:
        """Leave an instruction to the user. `unfetched` is its code, if a download failed."""
        entry.leave(reason)
        self.unfinished.add(entry.line)
        self.unfetched |= {entry.line: unfetched} if unfetched else {}

    def needs_network(self, entry: Entry, what: str) -> InputError:
        """Return the error for an instruction that needs a download to change the engine."""
        return InputError(
            f"it needs the network to change {self.engine.name} ({what}), and an import has "
            "none. Save what it fetches in the context and COPY that, or import the diff by its "
            f"URL. If it does not change {self.engine.name}, add --skip {entry.line}."
        )


def not_in_context(entry: Entry, path: object) -> InputError:
    """Return the error for a path that the build context lacks."""
    return InputError(
        f"the context has no {path}, or .dockerignore hides it. Give --context the folder that "
        f"`docker build` gets. If the engine does not need it, add --skip {entry.line}."
    )
