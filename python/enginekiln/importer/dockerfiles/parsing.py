"""Parses a Dockerfile into its stages, and expands its variables as BuildKit does."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from e2b_dockerfile_utils import (
    DockerfileHeredoc,
    DockerfileInstruction,
    DockerfileSyntaxError,
    ShellLex,
    chomp_heredoc_content,
    parse_dockerfile_ast,
)

from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.text import decode_saved
from enginekiln.importer.dockerfiles.unknown_effect import UnknownEffectError, unknown_variable
from enginekiln.oci.filesystem import USUAL_PATH
from enginekiln.oci.image import architecture
from enginekiln.patches.series import read_patch_bytes

Instruction = DockerfileInstruction
SKIPPABLE = ("RUN", "COPY", "ADD")

_NAMES = re.compile(r"(?i)(docker|container)file([._-].*)?|.*\.(docker|container)file")
_START = re.compile(r"((#.*|ARG .*|[ \t\r]*)\n)*FROM +\S")
_EXTENDS = r":\$\{?NAME\b(?!:?-)|\$\{?NAME(:\+|\}?:(?!-))"
_OTHER_KINDS = (".py", ".sh", ".patch", ".diff")


class LineError(InputError):
    """An error whose message names the Dockerfile's line already."""


def without_logins(text: str) -> str:
    """Remove the user name and password from each URL in a text."""
    return re.sub(r"(://)[^/\s]*@", r"\1", text)


def is_dockerfile(path: Path) -> bool:
    """Recognise a Dockerfile by its name, or by a first instruction of FROM."""
    if path.suffix in _OTHER_KINDS or not os.path.isfile(path):
        return False
    return bool(_NAMES.fullmatch(path.name) or _START.match(_read(path)))


def _read(path: Path) -> str:
    return decode_saved(read_patch_bytes(path, str(path)), path).replace("\r\n", "\n")


def body(heredoc: DockerfileHeredoc) -> str:
    """Return a heredoc's text, without its leading tabs if it starts with `<<-`."""
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


class Variables:
    """The values that ARG and ENV have set so far."""

    def __init__(
        self, escape: str, given: Mapping[str, str], of_image: Mapping[str, str] | None = {}
    ) -> None:
        """`of_image` has the base image's variables, or is None if only those `given` are known."""
        self._escape, self._is_image_known = escape, of_image is not None
        self.values = {"PATH": USUAL_PATH, **(of_image or {}), **given}
        self._declared: set[str] = set()
        # What ENV has set. In a value, `$` and its own name stand for the base image's value.
        self.lasting: dict[str, str] = {}

    def is_known(self, name: str) -> bool:
        """Say whether a variable's value is known, even if only as unset."""
        return self._is_image_known or name in self.values or name in self._declared

    def _expand(self, text: str, more: Mapping[str, str], raw_quotes: bool) -> str:
        env = {**self.values, **more}
        lexer = ShellLex(
            self._escape, skip_process_quotes=raw_quotes, env=env, skip_unset_env=False
        )
        try:
            return lexer.process_word(text)
        except ValueError as error:
            raise InputError(f"{error}. Correct it, or give the value with --build-arg.") from None

    def expand(self, text: str, raw_quotes: bool = False, more: Mapping[str, str] = {}) -> str:
        """Replace the variables in a word. Refuse a result that depends on the base image.

        With `raw_quotes`, quotes are ordinary characters. `more` has further values.
        """
        expanded = self._expand(text, more, raw_quotes)
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text):
            is_known = self.is_known(name) or name in more
            if not is_known and self._expand(text, {**more, name: "\0"}, raw_quotes) != expanded:
                raise UnknownEffectError.of(unknown_variable(name))
        return expanded

    def declare(self, words: list[str], given: Mapping[str, str], outer: Mapping[str, str]) -> None:
        """Apply an ARG. `given` has the --build-arg values, and `outer` the ARGs before FROM."""
        for word in words:
            name, has_default, default = word.partition("=")
            self._declared.add(name)
            if name in given:
                self.values[name] = given[name]
            elif has_default:
                self.values[name] = self.expand(default)
            elif name in outer:
                self.values[name] = outer[name]

    def assign(self, triples: list[str]) -> list[str]:
        """Apply an ENV and return its names. Its values see only the earlier variables."""
        new, lasting = {}, {}
        for word, text in zip(triples[::3], triples[1::3], strict=True):
            name = self.expand(word)
            # A list such as /mine:$PATH extends whatever the lane's own image has.
            is_extended = re.search(_EXTENDS.replace("NAME", re.escape(name)), text)
            old, kept = self.values.get(name, ""), self.lasting.get(name, f"${name}")
            new[name] = self.expand(text, more={name: old} if is_extended else {})
            lasting[name] = self.expand(text, more={name: kept} if is_extended else {})
        self.values |= new
        self.lasting |= lasting
        return list(new)


class BuildStage(NamedTuple):
    start: Instruction
    name: str  # The stage's number, if it has no name.
    base: "BuildStage | str"  # An earlier stage, or an image's name.
    steps: list[Instruction]

    @property
    def chain(self) -> list["BuildStage"]:
        """The stages that this one is built on, from the first, and then this one."""
        stages = [self]
        while not isinstance(base := stages[-1].base, str):
            stages.append(base)
        return stages[::-1]

    @property
    def image(self) -> str:
        """The name of the image at the start of the chain."""
        return str(self.chain[0].base)


class Dockerfile:
    """A parsed Dockerfile. `arguments` are the values of --build-arg."""

    def __init__(self, path: Path, arguments: Mapping[str, str], cpu: str, text: str = "") -> None:
        """Parse the file at `path`, or else a `text` that stands for it."""
        self.path, self.arguments, self.text = path, arguments, text or _read(path)
        self.real_import: list[str] = []  # The commands that build the image, and import that.
        if "\0" in self.text:
            raise InputError(f"{path} is binary. Name a Dockerfile.")
        try:
            parsed = parse_dockerfile_ast(self.text)
        except DockerfileSyntaxError as error:
            cause = str(error).partition(": ")[2][:200]
            raise InputError(f"{path}:{error.line}: {cause}. Correct that line.") from None
        self.instructions, self.escape = parsed.instructions, parsed.escape_token
        platform = {name: arguments.get(name, value) for name, value in _platform(cpu).items()}
        self.outer = Variables(self.escape, platform)  # The ARGs before the first FROM.
        self.stages: list[BuildStage] = []
        for step in self.instructions:
            with self.blaming(step):
                self._add(step)
        if not self.stages:
            raise InputError(f"{path} has no FROM. Name a Dockerfile.")

    @contextmanager
    def blaming(self, step: Instruction) -> Iterator[None]:
        """Start any error of the block with an instruction's line, unless it has one."""
        try:
            yield
        except LineError:
            raise
        except InputError as error:
            cause = str(error)
            if isinstance(error, UnknownEffectError):
                can_skip = step.name in SKIPPABLE
                skip = f"To go on without the step, add --skip {step.start_line}." * can_skip
                cause = error.explained(self.real_import, skip)
            raise LineError(f"{self.path}:{step.start_line}: {without_logins(cause)}") from None

    def _add(self, step: Instruction) -> None:
        if not step.args and step.name not in ("ONBUILD", "CMD", "ENTRYPOINT"):
            raise InputError(f"{step.name} has no arguments. Correct that line.")
        if step.name == "FROM":
            words = step.args
            image = self.outer.expand(words[0])
            if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
                raise InputError("write it as FROM IMAGE, or FROM IMAGE AS NAME.")
            # The image may be empty if it is left to --build-arg. SPEC stands for it in any case.
            name = words[2].lower() if words[2:] else str(len(self.stages))
            earlier = (stage for stage in reversed(self.stages) if stage.name == image.lower())
            self.stages.append(BuildStage(step, name, next(earlier, image), []))
        elif self.stages:
            self.stages[-1].steps.append(step)
        elif step.name == "ARG":
            self.outer.declare(step.args, self.arguments, {})
        else:
            raise InputError(f"{step.name} comes before the first FROM. Move it below.")

    def stage_named(self, name: str) -> BuildStage | None:
        numbered = enumerate(self.stages)
        return next((s for at, s in numbered if name.lower() in (s.name, str(at))), None)

    def target(self, name: str | None) -> BuildStage:
        """Return the stage that --target names, or else the last one."""
        if stage := self.stage_named(name) if name else self.stages[-1]:
            return stage
        known = " ".join(stage.name for stage in self.stages)
        raise UsageError(f"{self.path} has no stage {name}. Give --target one of: {known}")

    @property
    def unused_arguments(self) -> list[str]:
        words = (word for step in self.instructions if step.name == "ARG" for word in step.args)
        return sorted(self.arguments.keys() - {word.partition("=")[0] for word in words})


def _platform(cpu: str) -> dict[str, str]:
    """Return the variables that BuildKit predefines, such as TARGETARCH."""
    arch = architecture(cpu)
    facts = {"PLATFORM": f"linux/{arch}", "OS": "linux", "ARCH": arch, "VARIANT": ""}
    return {side + key: value for side in ("TARGET", "BUILD") for key, value in facts.items()}


def version_in(image: str, package: str) -> str | None:
    """Return the package's version that an image's tag names, if it names one."""
    name, _, tag = image.partition("@")[0].rpartition("/")[2].lower().partition(":")
    version = r"(\d+(?:\.\d+)+(?:\.?(?:post|rc)\d+)?)"
    found = re.search(rf"{package}[-_]?v?{version}", tag)
    if not found and package in name:
        # NVIDIA's tags, such as 25.09, are dates.
        found = re.match(rf"(?!\d\d\.\d\d\b)v?{version}", tag) or re.search(f"-v{version}", tag)
    return found[1] if found else None
