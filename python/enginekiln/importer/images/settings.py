"""Takes an image's entry point, user, labels and other settings for the lane's image."""

import re
from collections.abc import Collection, Iterator

from enginekiln.base.document import Fields
from enginekiln.base.private_files import is_secret_setting, secret_flag_in
from enginekiln.importer.images.built_image import BuiltImage
from enginekiln.importer.images.report import SECRET, Difference
from enginekiln.importer.images.variables import VariableImport
from enginekiln.lanes.image_settings import ImageSettings
from enginekiln.oci.filesystem import Filesystem

# It prints a banner, and then runs the command.
_NVIDIA_ENTRYPOINT = ("/opt/nvidia/nvidia_entrypoint.sh",)
_BUILDERS_LABEL = "io.buildah.version"


def read_settings(config: Fields) -> ImageSettings:
    """Read the `config` section of an image. Equivalent values get one form."""
    ports, volumes = (config.get(key) or {} for key in ("ExposedPorts", "Volumes"))
    return ImageSettings(
        env=dict(line.partition("=")[::2] for line in config.get("Env") or ()),
        entrypoint=tuple(config.get("Entrypoint") or ()),
        command=tuple(config.get("Cmd") or ()),
        workdir=(config.get("WorkingDir") or "").rstrip("/"),
        user=config.get("User") or "",
        labels={k: v for k, v in (config.get("Labels") or {}).items() if k != _BUILDERS_LABEL},
        healthcheck={k: v for k, v in (config.get("Healthcheck") or {}).items() if v},
        ports=tuple(f"{port}/tcp" if port.isdigit() else port for port in sorted(ports)),
        volumes=tuple(path.rstrip("/") for path in sorted(volumes)),
        stop_signal=config.get("StopSignal") or "",
    )


def commands_of(settings: ImageSettings) -> list[str]:
    """Return the words of the entry point, the command and the health check."""
    return [*_start(settings), *settings.healthcheck.get("Test", ())]


def _start(settings: ImageSettings) -> tuple[str, ...]:
    return (*(settings.entrypoint or ()), *(settings.command or ()))


class SettingsImport:
    """Compares the image's settings with those of the lane's image."""

    def __init__(self, image: BuiltImage, files: Collection[str], has_own_system: bool) -> None:
        """`files` are the paths that the lane takes. With `has_own_system` it has no base image."""
        self._history, self._has_own_system = image.history, has_own_system
        self._variables = VariableImport(image, files, has_own_system)
        self._theirs = theirs = read_settings(image.files.image.settings)
        if has_own_system:
            self._theirs = theirs._replace(user=_numeric_user(image.files, theirs.user))

    def missing_from(self, ours: ImageSettings) -> ImageSettings:
        """Return what the lane must declare, given the settings that its image has now."""
        theirs, check = self._theirs, self._theirs.healthcheck
        entrypoint, command = self._start_to_take() or (ours.entrypoint, ours.command)
        is_same_start = (entrypoint, command) == (ours.entrypoint, ours.command)
        is_same_check = check == ours.healthcheck or secret_flag_in(check.get("Test", ()))
        return ImageSettings(
            env=self._variables.missing_from(ours.env),
            entrypoint=None if is_same_start else entrypoint,
            command=None if is_same_start else command or None,
            workdir="" if theirs.workdir == ours.workdir else theirs.workdir or "/",
            user="" if theirs.user == ours.user else theirs.user,
            labels={
                name: value
                for name, value in theirs.labels.items()
                if value != ours.labels.get(name) and not self._reason_to_leave_label(name)
            },
            healthcheck={} if is_same_check else check,
            ports=tuple(port for port in theirs.ports if port not in ours.ports),
            volumes=tuple(path for path in theirs.volumes if path not in ours.volumes),
            stop_signal="" if theirs.stop_signal == ours.stop_signal else theirs.stop_signal,
        )

    def _reason_to_leave_label(self, name: str) -> str:
        if is_secret_setting(name, self._theirs.labels[name]):
            return SECRET
        is_known = any(step.instruction for step in self._history.steps)
        is_bases = is_known and self._has_own_system and not self._history.assigns("LABEL", name)
        return "it describes the base image" if is_bases else ""

    def _start_to_take(self) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
        """Return the entry point and the command, unless ours should stay."""
        entrypoint, command = self._theirs.entrypoint or (), self._theirs.command or ()
        if secret_flag_in([*entrypoint, *command]):
            return None
        if not self._has_own_system:
            return entrypoint, command
        entrypoint = () if entrypoint == _NVIDIA_ENTRYPOINT else entrypoint
        is_set = any(step.instruction in ("ENTRYPOINT", "CMD") for step in self._history.own_steps)
        is_idle = not entrypoint and command in ((), ("bash",), ("/bin/bash",))
        return None if is_idle and not is_set else (entrypoint, command)

    def differences(self, ours: ImageSettings) -> Iterator[Difference]:
        """List the settings that the lane's finished image does not have."""
        theirs = self._theirs
        yield from self._variables.differences(ours.env)
        for name in (
            name for name in theirs.labels if theirs.labels[name] != ours.labels.get(name)
        ):
            how = self._reason_to_leave_label(name)
            yield Difference("setting", f"the label {name}", how, in_base=how != SECRET)
        if _start(theirs) and (theirs.entrypoint, theirs.command) != (
            ours.entrypoint,
            ours.command,
        ):
            how = f"the image starts {list(_start(theirs))}, and ours {list(_start(ours))}"
            is_secret = bool(secret_flag_in(_start(theirs)))
            yield Difference(
                "setting", "the entry point", SECRET if is_secret else how, not is_secret
            )
        for key in ("workdir", "user", "stop_signal", "healthcheck"):
            if (there := getattr(theirs, key)) != (here := getattr(ours, key)):
                is_secret = key == "healthcheck" and bool(secret_flag_in(there.get("Test", ())))
                how = SECRET if is_secret else f"it is {there!r}, and ours is {here!r}"
                yield Difference("setting", key, how)
        for name in sorted({*theirs.ports, *theirs.volumes} - {*ours.ports, *ours.volumes}):
            yield Difference("setting", name, "ours lacks this port or volume")


def _numeric_user(files: Filesystem, user: str) -> str:
    """Turn `name[:group]` into ids, because our image does not have the user's accounts."""

    def rows(table: str) -> list[list[str]]:
        lines = re.findall(r"(?m)^(?:[^:\n]*:){3}.*", files.text(f"etc/{table}"))
        return [line.split(":") for line in lines]

    name, _, group = user.partition(":")
    account = next((row for row in rows("passwd") if name in (row[0], row[2])), None)
    if user == "root" or not account:
        return user
    group = next((row[2] for row in rows("group") if row[0] == group), group)
    return f"{account[2]}:{group or account[3]}"
