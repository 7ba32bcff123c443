"""Reads the text of a RUN and of the scripts that it calls, to tell what it means to do."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from enginekiln.base.text import decode
from enginekiln.engines.engine import Engine
from enginekiln.importer.dockerfiles.parsing import Instruction, body
from enginekiln.importer.scripts.script_inputs import (
    DIFFS,
    PROGRAMS,
    searchable_text,
    without_comments,
)

_MAX_BYTES = 1 << 20
# Commands that apply a diff.
_APPLIES = re.compile(r"(?<![\w./-])patch +[-<]|\bgit +(-C +\S+ +)?(apply|am|cherry-pick)\b")
# Commands that write files.
_WRITES = re.compile(
    r"\b(sed|perl)\b.* -\w*i|\b(cp|mv|rm|ln|tee|rsync|tar|unzip|curl|wget|touch) |\.write\w*\("
    r"|\bgit +(-C +\S+ +)?(checkout|pull|reset|merge)\b"
    r"|shutil\.|(?<![-=<>\d])>>? *[\"']?(\$|(?!/dev/|/tmp/)\S*/)|urlretrieve|_patchlib"
)
# Code that looks for site-packages.
_LOOKS_UP = r"-packages\b|getsitepackages|p(ure|lat)lib|inspect\.get(source)?file|Location"
_INTERPRETER = r"(?:python[\d.]*|bash|sh)"


def script_of(step: Instruction) -> str:
    """Return the text that the shell gets, with any heredocs."""
    if is_one_heredoc(step):
        return body(step.heredocs[0])
    return step.args[0] + "".join(f"\n{text.content}{text.name}" for text in step.heredocs)


def is_one_heredoc(step: Instruction) -> bool:
    return len(step.heredocs) == 1 and bool(re.fullmatch(r"<<-? *\S+", step.args[0]))


class Command(NamedTuple):
    """All the code that one RUN executes, as far as it can be found."""

    text: str  # The command and the code of the files that it names, with variables filled in.
    files: list[str]  # The scripts and diffs that it names, in that order.
    engine: Engine

    @property
    def names_the_engine(self) -> bool:
        """Whether the code looks for the engine's installed files."""
        package = self.engine.package
        ways = (
            _LOOKS_UP,
            rf"\b{package}[\w.]*\.__(file|path)__|find_spec\(.{package}|\b{package}/\S*\.py\b",
            rf"\$\{{?\w*{package.upper()}\w*_(DIR|ROOT|HOME|SRC|PATH)",
            *map(re.escape, self.engine.image_paths),
        )
        return bool(re.search("|".join(ways), self.text))

    @property
    def means_to_edit(self) -> bool:
        """Whether the code appears to change the engine's files."""
        writes = self.names_the_engine and _WRITES.search(self.text)
        return bool(writes or _APPLIES.search(self.text))

    def packages_among(self, modules: Iterable[str]) -> list[str]:
        """List the modules whose installed files the code reaches for."""
        before = r"(?:-packages|\$\{?\w+\}?\"?|\)\"?|^[-+]{3} \w|\{\w+\})/|[\w)] */ *[\"']"
        ways = (
            rf"(?:{before})(\w+)(?![\w.-])",
            r"\b(\w+)(?:\.\w+)*\.__(?:file|path)__",
            r"find_spec\(.(\w+)[\w.]*.\)\.",
            r"pip3? show (\S+).*Location",
        )
        found = {name for way in ways for name in re.findall(way, self.text, re.M)}
        return [module for module in modules if module in found]

    def runs_a_download(self, earlier: str) -> bool:
        """Say whether the code runs a downloaded script that may be a patch.

        `earlier` is the text of the earlier steps whose downloads failed.
        """
        hints = rf"(?i)\.py$|patch|fix|\b{self.engine.package}\b"
        for address in re.findall(r"\w+://[^\s\"'|;)?]+", f"{earlier}\n{self.text}"):
            name = re.escape(posixpath.basename(address))
            if re.search(r"\.(py|sh)$", address) and re.search(hints, address):
                saved = re.findall(r"(?:-[a-zA-Z]*[oO]|>) *(\S+)", f"{earlier}\n{self.text}")
                names = "|".join([name, *(re.escape(posixpath.basename(s)) for s in saved)])
                use = rf"\b{_INTERPRETER} +(\S*/)?({names})(?!\S)|{name}\S* *\| *{_INTERPRETER}\b"
                if re.search(use, self.text) and "get-pip" not in address:
                    return True
        return False


def read_command(
    text: str, variables: Mapping[str, str], files: Mapping[str, Path], engine: Engine
) -> Command:
    """Collect a RUN's code. `files` maps the image's plain files to their paths on the host."""
    by_name: dict[str, list[str]] = {}
    for path in files:
        by_name.setdefault(posixpath.basename(path), []).append(path)
    named: dict[str, str] = {}
    waiting = [("", without_comments(text))]
    for caller, code in waiting:
        for path in _named_in(_filled(code, variables), caller, by_name):
            if path not in named and (inner := _code_of(files[path])):
                named[path] = inner
                waiting += [] if path.endswith(DIFFS) else [(path, inner)]
    whole = _filled("\n".join([waiting[0][1], *named.values()]), variables)
    values = (value for name, value in variables.items() if re.search(rf"['\"]{name}['\"]", whole))
    return Command("\n".join([whole, *values]), list(named), engine)


def _filled(text: str, variables: Mapping[str, str]) -> str:
    """Replace each known `$NAME` with its value."""
    return re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda m: variables.get(m[1] or m[2], m[0]), text)


def _named_in(code: str, caller: str, by_name: Mapping[str, list[str]]) -> list[str]:
    """List the files that some code names. `caller` is the path of that code's own file."""
    if caller.endswith(".py"):  # Follow only imports. Other Python files are named to be edited.
        words = [f"{name}.py" for name in re.findall(r"(?:import|from) +(\w+)", code)]
        beside = {f"{posixpath.dirname(caller)}/{word}" for word in words}
        found = [path for word in words for path in by_name.get(word, ()) if path in beside]
        code = " ".join(re.findall(r"\S+\.(?:patch|diff|sh)\b", code))
    else:
        found, code = [], re.sub(r"\b(chmod|chown|rm|ls) [^;&|\n]*", "", code)
    for word in re.findall(r"[\w.+*/-]+", code):
        folder, name = posixpath.split(word)
        pattern = re.escape(name).replace(r"\*", ".*")
        is_pattern = "*" in name and "." in name
        names = [n for n in by_name if re.fullmatch(pattern, n)] if is_pattern else [name]
        paths = [path for one in names for path in by_name.get(one, ())]
        exact = [path for path in paths if posixpath.dirname(path).endswith(folder)]
        found += exact if exact or is_pattern or "-packages" in folder else paths
    return found


def _code_of(path: Path) -> str:
    """Return the searchable text of a script or a diff, and "" for any other file."""
    if not os.access(path, os.R_OK) or path.stat().st_size > _MAX_BYTES:
        return ""
    text = decode(path.read_bytes())
    is_code = path.name.endswith(PROGRAMS + DIFFS) or text.startswith("#!")
    return searchable_text(path.name, text) if is_code else ""
