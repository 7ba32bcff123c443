"""Reads the build steps in an image's history, and finds where its base image ends."""

import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from enginekiln.base.private_files import secret_flag_in
from enginekiln.oci.image import Image

_INSTRUCTION = re.compile(
    r"(ADD|ARG|CMD|COPY|ENTRYPOINT|ENV|EXPOSE|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|SHELL"
    r"|STOPSIGNAL|USER|VOLUME|WORKDIR)\b\s*(.*)",
    re.S,
)
# Builders put the values of all build arguments, secret or not, before a RUN's shell.
_BEFORE_COMMAND = re.compile(
    r"(RUN )?(\|\d+ .*?(?=/bin/\w*sh )|\|\d+( \w+=\S*)* )?(\S*sh -c )?", re.S
)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@|(?<=Bearer )\S+|(?<=\?)\w+=\S+")
_SCRIPT = re.compile(r"(?<![\w*.-])([\w.-]+)\.(?:py|sh|patch|diff)\b")
_SHOWN = 200  # Characters of a step.


class Step(NamedTuple):
    """One entry of the history. Its instruction is empty if the image has no history."""

    number: int
    instruction: str
    arguments: str
    layer: int | None  # The index of the layer that it made, if it made one.
    follows_from: bool = False  # Podman marks the first step after each FROM.

    @property
    def is_a_copy(self) -> bool:
        return self.instruction in ("COPY", "ADD")

    @property
    def text(self) -> str:
        """The step in one line, without any secret."""
        arguments = _LOGIN.sub("", " ".join(self.arguments.split()))
        if secret_flag_in([arguments]):
            arguments = "(not shown, because it holds a secret)"
        text = re.sub(r"[\x00-\x1f\ud800-\udfff]", "?", f"{self.instruction} {arguments}".strip())
        return text[: _SHOWN - 3] + "..." if len(text) > _SHOWN else text

    def title(self, changed: Collection[str], package: str) -> str:
        """Name this step's patch after the script or diff that it runs, or else after a file."""
        stems = [posixpath.splitext(posixpath.basename(path))[0] for path in sorted(changed)]
        scripts = [] if self.is_a_copy else _SCRIPT.findall(self.text)
        for script in (script for script in scripts if script not in stems):
            words = re.sub(r"[_-]+", " ", script).removeprefix("patch ").strip()
            if words not in ("", "patch", "fix", "apply", "setup", package):
                return words
        edited = next((stem for stem in stems if stem != "__init__"), package)
        return f"{'copy' if self.is_a_copy else 'edit'} {edited.replace('_', ' ').strip()}"


class History(NamedTuple):
    """An image's steps. The first `base_steps` of them made its base image."""

    steps: list[Step]
    base_steps: int

    @property
    def base_layers(self) -> int:
        return sum(step.layer is not None for step in self.steps[: self.base_steps])

    @property
    def own_steps(self) -> list[Step]:
        """The steps on top of the base image."""
        return self.steps[self.base_steps :]

    def step_of(self, layer: int) -> Step:
        return next(step for step in self.steps if step.layer == layer)

    def assigns(self, instruction: str, name: str) -> bool:
        """Say whether an ENV or a LABEL on top of the base sets this name."""
        pattern = rf"""(^|\s)"?{re.escape(name)}"?=|^{re.escape(name)}\s"""
        steps = (step for step in self.own_steps if step.instruction == instruction)
        return any(re.search(pattern, step.arguments) for step in steps)


def read_history(image: Image, engine_layer: int, base: Image | None) -> History:
    """Read the steps. `engine_layer` first installs the engine, and `base` is the lane's image."""
    steps, count = _steps(image), len(base.layers) if base else 0
    if base and _layer_ids(image)[:count] == _layer_ids(base):
        last = next(step.number for step in steps if step.layer == count - 1)
        return History(steps, last)
    engine_step = next(step.number for step in steps if step.layer == engine_layer)
    starts = [at for at in range(1, len(steps)) if _starts_a_build(steps, at)]
    later = [at for at in starts if at >= engine_step]
    # If no build started after the engine was installed, the last build installed it itself.
    return History(steps, later[0] if later else max(starts, default=engine_step))


def _layer_ids(image: Image) -> list[str]:
    return [layer.diff_id for layer in image.layers]


def _starts_a_build(steps: list[Step], at: int) -> bool:
    """Say whether a step comes right after a finished image.

    Docker records no FROM. But an image ends with its entry point or its command, so any layer
    after those belongs to another build.
    """
    endings = ("ENTRYPOINT", "CMD")
    has_ended = steps[at - 1].instruction in endings and steps[at].instruction not in endings
    return steps[at].follows_from or (has_ended and any(s.layer is not None for s in steps[at:]))


def _steps(image: Image) -> list[Step]:
    listed = image.config.get("history")
    entries = [e for e in listed if isinstance(e, dict)] if isinstance(listed, list) else []
    if sum(not entry.get("empty_layer") for entry in entries) != len(image.layers):
        # The history is optional, and a squashed image keeps one that no longer fits.
        return [Step(layer + 1, "", "", layer) for layer in range(len(image.layers))]
    layers = iter(range(len(image.layers)))
    return [
        Step(
            number,
            *_parse(str(entry.get("created_by") or "")),
            layer=None if entry.get("empty_layer") else next(layers),
            follows_from=str(entry.get("comment")).startswith("FROM "),
        )
        for number, entry in enumerate(entries, 1)
    ]


def _parse(created_by: str) -> tuple[str, str]:
    """Split a step, as BuildKit, Podman or Docker's old builder records it."""
    text = created_by.strip().removesuffix("# buildkit").strip()
    if match := _INSTRUCTION.match(text.partition("#(nop)")[2].strip() or text):
        # Podman records a hash of what it copied, in place of its name.
        return match[1], re.sub(r"^(file|dir|multi):\w{64}\S* in ", "to ", match[2])
    return "RUN" if text else "", _BEFORE_COMMAND.sub("", text, count=1)
