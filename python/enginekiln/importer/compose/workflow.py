"""Imports a Compose service: writes its recipe and its patches together, or nothing at all."""

import re
import shlex
import tempfile
from contextlib import ExitStack
from pathlib import Path

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.private_files import is_secret_setting
from enginekiln.base.text import encode
from enginekiln.base.transaction import write_all
from enginekiln.engines.engine import Server
from enginekiln.importer.compose import shared_lane
from enginekiln.importer.compose.launch import Launch, launch_of
from enginekiln.importer.compose.mounts import replay_mount
from enginekiln.importer.compose.services import ComposeFile, Service, split_source
from enginekiln.importer.dockerfiles.chroot import Chroot
from enginekiln.importer.dockerfiles.instructions.settings import settings_of
from enginekiln.importer.dockerfiles.instructions.state import BuildState, Findings, StageState
from enginekiln.importer.dockerfiles.parsing import Dockerfile, Instruction
from enginekiln.importer.dockerfiles.recording import record
from enginekiln.importer.dockerfiles.replay import explain_from, replay, until_settled
from enginekiln.importer.dockerfiles.report import Entry
from enginekiln.importer.dockerfiles.workflow import Destination, Imported, lock_writes
from enginekiln.importer.draft import Draft
from enginekiln.importer.options import ImportOptions
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.lanes.image_writer import new_recipe
from enginekiln.lanes.lane import Lane, lane_files
from enginekiln.lanes.recipe import RECIPES, Recipe

_CARRIED = ("image", "entrypoint", "command", "environment", "env_file", "volumes", "working_dir")


def import_service(named: str, to: Destination, options: ImportOptions) -> Imported:
    """Turn the service that `FILE` or `FILE#SERVICE` names into a recipe of SPEC's lane."""
    if not (to.spec_for and (lane := to.spec.lane)):
        raise UsageError("a recipe needs a lane. Make one with `enginekiln pin`, and name that.")
    if options.arguments or not options.sandboxed:
        raise UsageError("a Compose file takes no `--`, and its fixed paths need the sandbox")
    path, name = split_source(named)
    with ExitStack() as opened:
        scratch = opened.enter_context(tempfile.TemporaryDirectory(prefix="enginekiln-import-"))
        draft = Draft(to.spec, to.folder, to.spec_for, opened)
        if not (server := draft.source.engine.server):
            raise UsageError(f"{draft.source} has no server. Name a lane of one that has.")
        file = ComposeFile(path, options.variables)
        service = file.service(file.choose(name, draft.source.engine))
        recipe_path = _recipe_path(lane, service)
        if recipe_path.exists() and to.resumed:
            return Imported([], [], [], recipe=recipe_path)
        if any(recipe_path.with_suffix(suffix).exists() for suffix in (".yaml", ".yml")):
            raise InputError(f"the recipe {recipe_path.stem} exists already. Rename or remove it.")
        container = _Container(path, service, draft, options)
        state = until_settled(container.start, Path(scratch))
        record(state, f"{shared_lane.ORIGIN} {path.name}")
        recipe = container.recipe(state, server, Recipe(recipe_path, lane.name))
        locks = lock_writes(state.build.dockerfile, draft, state.installs)
        patches = [patch for entry in container.entries for patch in entry.patches]
        writes = locks | draft.patch_writes(options.force) | new_recipe(recipe)
    heading = (
        f"# Imported from the service {service.name!r} of {shared_lane.ORIGIN} {path.name!r}.\n"
    )
    writes[recipe_path] = encode(heading) + (writes[recipe_path] or b"")
    added = [shared_lane.name_in(lane, patch) for patch in patches]
    write_all(writes | shared_lane.keep_from_others(lane, added))
    entries = sorted(container.entries, key=lambda entry: entry.line)
    return Imported(entries, patches, [path for path in locks if locks[path]], recipe=recipe_path)


def _recipe_path(lane: Lane, service: Service) -> Path:
    name = re.sub(r"[^a-z0-9_.-]+", "-", service.name.lower())
    is_free = name[:1].isalpha() and name not in lane_files()
    return lane.root / RECIPES / f"{name if is_free else f'{lane.name}-{name}'}.yaml"


class _Container:
    """Simulates the start of a service's container, as the replay of a Dockerfile would."""

    def __init__(self, path: Path, service: Service, draft: Draft, options: ImportOptions) -> None:
        self._service, self._draft, self._options = service, draft, options
        self._file = Dockerfile(
            path, {}, draft.spec.target.cpu, f"FROM {shlex.quote(service.image)}"
        )
        self.entries: list[Entry] = []
        self._launch = Launch([], {})

    def _entry(self, text: str, *keys: str, line: int = 0) -> Entry:
        """Add a line to the report, for the first of the keys that the service has."""
        lines = self._service.lines
        line = line or next(
            (lines[key] for key in keys if key in lines), min(lines.values() or [1])
        )
        step = Instruction(text.partition(":")[0], text, [], [], False, [], line, line)
        self.entries.append(Entry(step))
        return self.entries[-1]

    def start(self, scratch: Path, findings: Findings) -> StageState:
        """Put the mounts in place, and run the service's command up to the server's start."""
        service, file, self.entries = self._service, self._file, []
        build = BuildState(
            file, Chroot(scratch), self._draft, self._options, scratch, findings, replay
        )
        state = StageState(build, build.target)
        with file.blaming((entry := self._entry(f"image: {service.image}", "image")).step):
            explain_from(state, entry)
        for mount in sorted(service.mounts, key=lambda mount: mount.target.count("/")):
            with file.blaming(
                (entry := self._entry(f"volumes: {mount.target}", line=mount.line)).step
            ):
                replay_mount(state, entry, mount)
        state.folder = service.working_dir or state.folder
        words = shlex.join([*(service.entrypoint or ()), *(service.command or ())][:2])
        self._command = self._entry(f"command: {words} ...", "entrypoint", "command")
        with file.blaming(self._command.step):
            self._launch = launch_of(state, self._command, service)
        return state

    def recipe(self, state: StageState, server: Server, empty: Recipe) -> Recipe:
        """Fill a recipe in, and complete the report."""
        service, launch, lane = self._service, self._launch, self._draft.spec.lane
        assert lane
        names = state.rootfs.installed_name
        with self._file.blaming(self._command.step):
            mounted = [name for mount in service.mounts if (name := names(mount.target))]
            read = {name for access in launch.accesses if (name := names(access.path))}
            without = shared_lane.patches_of_others(state, lane, mounted, read)
            arguments = self._without_secrets(launch.arguments)
            model, arguments = ("", arguments) if launch.entrypoint else _model(server, arguments)
        self._command.remarks.insert(0, str(empty.path))
        self._command.is_carried = True
        variables = self._variables()
        # Only an image's variables can extend what they would be otherwise.
        paths = {name: text for name, text in variables.items() if f"${name}" in text}
        is_replaced = launch.entrypoint or lane.image().entrypoint
        image = ImageSettings(
            env=paths,
            files=settings_of(state).files,
            entrypoint=launch.entrypoint if is_replaced else None,
            workdir=service.working_dir,
        )
        if packages := state.settings.packages:
            self._command.declared = [d for d in self._command.declared if d not in packages]
            self._command.leave(
                f"add {', '.join(packages)} to the `packages` of the recipe's image"
            )
        if "build" in service.lines:
            self._entry("build:", "build").leave("import its Dockerfile too, if you have not")
        if others := [key for key in service.lines if key not in (*_CARRIED, "build")]:
            self._entry(f"{others[0]}:", others[0]).leave(f"keep {', '.join(others)} in Compose")
        return empty._replace(
            model=model,
            args=tuple(arguments),
            env={name: text for name, text in variables.items() if name not in paths},
            without=dict.fromkeys(without, ""),
            image=image,
        )

    def _variables(self) -> dict[str, str]:
        """Return the variables to store, which are all but the secrets."""
        given = self._launch.variables
        # An empty secret stays out too, or it would hide the one that the user sets at the start.
        secrets = [name for name, text in given.items() if is_secret_setting(name, text or "empty")]
        keys = [name for name in secrets if name.endswith("API_KEY") and given[name]]
        if given:
            entry = self._entry("environment:", "environment", "env_file", "entrypoint")
            entry.is_carried = len(secrets) < len(given)
            entry.explain(
                f"the recipe has {len(given) - len(secrets)} of its {len(given)} variables"
            )
            if secrets:
                entry.leave(f"set the secret {', '.join(secrets)} where you start the server")
            with self._file.blaming(entry.step):
                self._require_force(keys)
        return {name: text for name, text in given.items() if name not in secrets}

    def _without_secrets(self, words: list[str]) -> list[str]:
        kept, secrets, is_value = [], [], False
        for word in words:
            flag, has_value, value = word.partition("=")
            if flag.startswith("--") and is_secret_setting(flag, value or "empty"):
                secrets.append(flag)
                is_value = not has_value
            elif word.startswith("-") or not is_value:
                kept.append(word)
                is_value = False
        self._require_force(secrets)
        if secrets:
            self._command.leave(f"give the secret {', '.join(secrets)} when you start the server")
        return kept

    def _require_force(self, secrets: list[str]) -> None:
        if secrets and not self._options.force:
            raise InputError(
                f"{secrets[0]} is a secret, which no recipe stores, and without it the server may "
                "answer anyone. Add --force to leave it out, and give it at each start."
            )


def _model(server: Server, words: list[str]) -> tuple[str, list[str]]:
    """Take the model out of the server's arguments."""
    model, rest = None, list(words)
    if rest and not server.model_flag and not rest[0].startswith("-"):
        model = rest.pop(0)
    names = (*server.model_flag, "--model")
    flags = [at for at, word in enumerate(rest) if word.partition("=")[0] in names]
    if model is None and len(flags) == 1:
        _, has_value, model = rest.pop(flags[0]).partition("=")
        model = model if has_value or not rest[flags[0] :] else rest.pop(flags[0])
    if model is not None and model[:1] in ("", "-"):
        raise InputError("its model is empty. Give the variable that names it, with --env.")
    return model or "", rest
