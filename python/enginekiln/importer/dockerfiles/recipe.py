"""A Dockerfile's stages and variables, as BuildKit reads them."""

import os
import re
from collections.abc import Iterable, Mapping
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
from enginekiln.oci.image import architecture
from enginekiln.patches.series import read_patch_bytes

Instruction = DockerfileInstruction

_NAMES = re.compile(r"(?i)(docker|container)file([._-].*)?|.*\.(docker|container)file")
_START = re.compile(rb"(\xef\xbb\xbf)?((#.*|ARG .*|[ \t\r]*)\n)*FROM +\S")
_OTHER_KINDS = (".py", ".sh", ".patch", ".diff")


class LineError(InputError):
    """Its message names the line already."""


def is_dockerfile(path: Path) -> bool:
    """By its name, or by how it starts."""
    if path.suffix in _OTHER_KINDS or not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return bool(_NAMES.fullmatch(path.name) or _START.match(file.read(1 << 16)))


def body(heredoc: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(heredoc.content) if heredoc.chomp else heredoc.content


class Variables:
    """What ARG and ENV have set so far."""

    def __init__(self, escape: str, values: Mapping[str, str]) -> None:
        self._escape, self.values = escape, dict(values)
        self._declared: set[str] = set()

    def _lexer(self, more: Mapping[str, str] = {}, keeps_quotes: bool = False) -> ShellLex:
        known = {**self.values, **more}
        return ShellLex(
            self._escape, skip_process_quotes=keeps_quotes, env=known, skip_unset_env=False
        )

    def expand(self, text: str, keeps_quotes: bool = False) -> str:
        try:
            return self._lexer(keeps_quotes=keeps_quotes).process_word(text)
        except ValueError as error:
            raise InputError(f"{error}. Correct it, or give the value with --build-arg.") from None

    def path(self, text: str) -> str:
        """A variable of the base image would vanish from it, and so move the file."""
        expanded = self.expand(text)
        for name in re.findall(r"\$\{?([A-Za-z_]\w*)(?![\w:+?-])", text):
            is_known = name in self.values or name in self._declared
            if not is_known and "\0" in self._lexer({name: "\0"}).process_word(text):
                raise InputError(
                    f"only the base image can have set ${name}. Give it as --env {name}=VALUE."
                )
        return expanded

    def declare(self, words: list[str], given: Mapping[str, str], outer: Mapping[str, str]) -> None:
        """An ARG. `outer` are those before the first FROM."""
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
        """An ENV, whose values all see the variables as they were before it. Gives the names."""
        pairs = zip(triples[::3], triples[1::3], strict=True)
        new = {self.expand(name): self.expand(value) for name, value in pairs}
        self.values |= new
        return list(new)


class BuildStage(NamedTuple):
    start: Instruction
    name: str  # Its number, if it has none.
    base: "BuildStage | str"
    steps: list[Instruction]

    @property
    def chain(self) -> list["BuildStage"]:
        """From the one that starts from an image, to itself."""
        return [self] if isinstance(self.base, str) else [*self.base.chain, self]

    @property
    def image(self) -> str:
        return self.base if isinstance(self.base, str) else self.base.image


class Recipe:
    def __init__(self, path: Path, arguments: Mapping[str, str], cpu: str) -> None:
        self.path, self.arguments = path, arguments
        self.text = decode_saved(read_patch_bytes(path, str(path)), path).replace("\r\n", "\n")
        if "\0" in self.text:
            raise InputError(f"{path} is binary. Name a Dockerfile.")
        try:
            parsed = parse_dockerfile_ast(self.text)
        except DockerfileSyntaxError as error:
            cause = str(error).partition(": ")[2][:200]
            raise InputError(f"{path}:{error.line}: {cause}. Correct that line.") from None
        self.instructions, self.escape = parsed.instructions, parsed.escape_token
        self.outer = Variables(self.escape, {**_platform(cpu), **_among(arguments, _platform(cpu))})
        self.stages: list[BuildStage] = []
        for step in self.instructions:
            try:
                self._add(step)
            except InputError as error:
                raise self.error(step, error) from None
        if not self.stages:
            raise InputError(f"{path} has no FROM. Name a Dockerfile.")

    def error(self, step: Instruction, cause: object) -> LineError:
        return LineError(f"{self.path}:{step.start_line}: {cause}")

    def _add(self, step: Instruction) -> None:
        if not step.args and step.name not in ("ONBUILD", "CMD", "ENTRYPOINT"):
            raise InputError(f"{step.name} has no arguments. Correct that line.")
        if step.name == "FROM":
            words = step.args
            image = self.outer.expand(words[0])
            if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
                raise InputError("write it as FROM IMAGE, or FROM IMAGE AS NAME.")
            # An image that is left to --build-arg is as unknown as any other: SPEC stands for it.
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
        if stage := self.stage_named(name) if name else self.stages[-1]:
            return stage
        known = " ".join(stage.name for stage in self.stages)
        raise UsageError(f"{self.path} has no stage {name}. Give --target one of: {known}")

    @property
    def unused_arguments(self) -> list[str]:
        words = (word for step in self.instructions if step.name == "ARG" for word in step.args)
        return sorted(self.arguments.keys() - {word.partition("=")[0] for word in words})


def _among(values: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: values[name] for name in names if name in values}


def _platform(cpu: str) -> dict[str, str]:
    arch = architecture(cpu)
    facts = {"PLATFORM": f"linux/{arch}", "OS": "linux", "ARCH": arch, "VARIANT": ""}
    return {side + key: value for side in ("TARGET", "BUILD") for key, value in facts.items()}


def version_in(image: str, package: str) -> str | None:
    """The release of the package that an image's tag names."""
    name, _, tag = image.partition("@")[0].rpartition("/")[2].lower().partition(":")
    version = r"(\d+(?:\.\d+)+(?:\.?(?:post|rc)\d+)?)"
    found = re.search(rf"{package}[-_]?v?{version}", tag)
    if not found and package in name:
        # NVIDIA's tags, such as 25.09, are dates.
        found = re.match(rf"(?!\d\d\.\d\d\b)v?{version}", tag) or re.search(f"-v{version}", tag)
    return found[1] if found else None
