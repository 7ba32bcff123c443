"""Collects the code that a RUN executes, and tells what it could do if it ran to its end."""

import ast
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from enginekiln.base.text import decode
from enginekiln.importer.scripts.script_inputs import DIFFS, PROGRAMS, searchable_text
from enginekiln.importer.shell import SHELLS, Command, Script

_MAX_BYTES = 1 << 20
_READ_ONLY = {"echo", "printf", "true", "false", ":", "test", "[", "exit", "grep", "cat", "ls"}
_READ_ONLY |= {"head", "tail", "wc", "cut", "tr", "cmp", "sha256sum", "md5sum", "which", "du"}
_PIP_QUESTIONS = {"show", "list", "freeze", "check", "tree"}
# Python code that uses none of these names cannot change a file.
_PYTHON_WRITES = re.compile(
    r"write\w*|dump|shutil|subprocess|system|popen|exec\w*|eval|runpy|fileinput|urlretrieve"
    r"|rename|replace|remove|unlink|rmdir|\w*link_to|symlink|touch|truncate|extract\w*|_patchlib"
)
_FINDS_PACKAGES = r"(site|dist)-packages|getsitepackages|p(ure|lat)lib|__(file|path)__|find_spec"


def _is_python(command: Command) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", command.program))


def _pip_command(command: Command) -> set[str]:
    """Return the words after `pip`, for a call of pip or `uv pip`. Otherwise return none."""
    names = [command.program, *command.words[1:]]
    at = next((at for at, name in enumerate(names) if re.fullmatch(r"pip[\d.]*", name)), None)
    is_pip = at == 0 or (at and (_is_python(command) or command.program == "uv"))
    return set(names[at:]) if is_pip else set()


def _can_write(python: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(python)))
    except (SyntaxError, ValueError):
        return True
    names = (getattr(node, key, None) for node in nodes for key in ("id", "attr", "name", "module"))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    has_mode = any(
        isinstance(text, str) and re.fullmatch(r"[wax]b?\+?|rb?\+", text) for text in texts
    )
    return has_mode or any(_PYTHON_WRITES.fullmatch(str(name)) for name in names)


class Code:
    """A step's own shell code, and that of the scripts and diffs of the image that it names."""

    def __init__(self, text: str, variables: Mapping[str, str], files: Mapping[str, Path]) -> None:
        """`files` maps the image's plain files to their paths on the host."""
        self._variables, self._files = variables, files
        self._by_name: dict[str, list[str]] = {}
        for path in files:
            self._by_name.setdefault(posixpath.basename(path), []).append(path)
        self.scripts: list[Script] = []
        self.named: dict[str, str] = {}  # The text of each script and diff, by its path.
        self._add_script(text)

    def _filled(self, text: str) -> str:
        """Replace each `$NAME` that ARG or ENV has set."""
        return re.sub(
            r"\$(\w+)|\$\{(\w+)\}", lambda m: self._variables.get(m[1] or m[2], m[0]), text
        )

    def _paths_of(self, word: str) -> list[str]:
        """List the image's files that a word may name, by the last part of its path."""
        folder, name = posixpath.split(self._filled(word))
        names = [n for n in self._by_name if fnmatchcase(n, name)] if "*." in name else [name]
        paths = [path for one in names for path in self._by_name.get(one, ())]
        exact = [path for path in paths if posixpath.dirname(path).endswith(folder)]
        return exact if exact or ("$" not in folder and folder.startswith("/")) else paths

    def _add_script(self, text: str) -> None:
        self.scripts.append(script := Script(text))
        for command in script.commands:
            if command.program in SHELLS and (inner := command.inline_code):
                self._add_script(inner)
            elif command.program in (*SHELLS, ".", "source") or _is_python(command):
                self.add_files(p for word in command.operands[:1] for p in self._paths_of(word))
            else:
                self.add_files(self._paths_of(command.words[0]))

    def add_files(self, paths: Iterable[str]) -> None:
        """Add those of the image's files that are scripts or diffs."""
        for path in paths:
            real = self._files.get(path)
            if path in self.named or not (real and os.access(real, os.R_OK)):
                continue
            text = decode(real.read_bytes()) if real.stat().st_size <= _MAX_BYTES else ""
            if path.endswith(PROGRAMS + DIFFS) or text.startswith("#!"):
                self.named[path] = searchable_text(path, text) if path.endswith(DIFFS) else text
                if path.endswith((".sh", ".bash")) or re.match(r"#!.*\b(ba|da)?sh\b", text):
                    self._add_script(text)

    @property
    def commands(self) -> list[Command]:
        return [command for script in self.scripts for command in script.commands]

    @property
    def text(self) -> str:
        """All of the code, without its comments and with the known variables filled in."""
        whole = "\n".join([self.scripts[0].text, *self.named.values()])
        read = (v for name, v in self._variables.items() if re.search(f"['\"]{name}['\"]", whole))
        return "\n".join([self._filled(searchable_text("", whole)), *read])

    @property
    def unset_variables(self) -> list[str]:
        """The variables that the shell code reads, and that neither it nor an instruction sets."""
        assigned = [(script, script.assignments) for script in self.scripts]
        return [
            name
            for script in self.scripts
            for name in script.variables_from_outside
            if name not in self._variables
            and not any(name in names for other, names in assigned if other is not script)
        ]

    def _python_of(self, command: Command) -> str | None:
        """Return the code that a call of Python runs, if it is at hand."""
        paths = (path for word in command.operands[:1] for path in self._paths_of(word))
        return command.inline_code or next(filter(None, map(self.named.get, paths)), None)

    def is_a_check(self, command: Command) -> bool:
        """Say whether a command only looks at things."""
        if command.program in _READ_ONLY or command.words[-1] in ("--version", "--help"):
            return True
        if pip := _pip_command(command):
            return not pip.isdisjoint(_PIP_QUESTIONS)
        if command.words[1:2] == ["-m"]:  # Bytecode goes into no patch.
            return command.words[2:3] in (["py_compile"], ["compileall"])
        python = self._python_of(command) if _is_python(command) else None
        return python is not None and not _can_write(python)

    @property
    def installs(self) -> int:
        """The number of commands that install or remove Python packages."""
        return sum(not _pip_command(c).isdisjoint({"install", "uninstall"}) for c in self.commands)

    def could_change(self, *packages: str) -> bool:
        """Say whether the code could change installed packages.

        It could if it looks for their files, if it applies a diff, if it runs code that is not
        here, or if it so much as names one of `packages`.
        """
        names = (_FINDS_PACKAGES, *(rf"(?<![\w-]){name}(?![\w-])" for name in packages))
        return bool(re.search("|".join(names), self.text)) or any(map(self._is_open, self.commands))

    def _is_open(self, command: Command) -> bool:
        """Say whether a command's effect lies in a diff, or in a script that we do not have."""
        if command.program == "patch" or (
            command.program == "git" and {"apply", "am"} & set(command.words)
        ):
            return True
        is_interpreter = command.program in (*SHELLS, ".", "source") or _is_python(command)
        if not is_interpreter:
            is_script = command.program.endswith(PROGRAMS)
            return is_script and self.named.keys().isdisjoint(self._paths_of(command.words[0]))
        if command.inline_code or "-m" in command.words or self.is_a_check(command):
            return False
        return self._python_of(command) is None
