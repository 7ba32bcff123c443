"""Works out from an image's settings how its containers start Python. Nothing is run."""

import posixpath
import re
import shlex
from typing import NamedTuple

from enginekiln.oci.filesystem import USUAL_PATH, Filesystem

_PYTHON = re.compile(r"python(3(\.\d+)?)?")
# Programs that run the rest of their command line.
_WRAPPERS = ("env", "exec", "tini", "dumb-init", "--", "serve-or-run")
_SHELLS = ("sh", "bash", "dash")


class Launch(NamedTuple):
    """How Python is started. Paths are the image's, and have no slash at either end."""

    python: str | None  # The interpreter, if the image has one.
    variables: dict[str, str]
    working_folder: str
    flags: str = ""  # The interpreter's one-letter options.
    # The folder that Python puts first on its path: the working folder, or that of the script.
    first_folder: str | None = None
    is_certain: bool = True  # False if a shell script or the user decides what runs.
    script_folders: tuple[str, ...] = ()  # What such a script may add to PYTHONPATH.

    def path_of(self, text: str) -> str:
        """Make a path absolute, as the started process would."""
        return posixpath.normpath(posixpath.join("/", self.working_folder, text)).strip("/")


def launch_of(files: Filesystem) -> Launch:
    """Follow the entry point and the command through wrappers and `#!` lines to Python."""
    settings = files.image.config.get("config") or {}
    words = [*(settings.get("Entrypoint") or ()), *(settings.get("Cmd") or ())]
    launch = Launch(None, files.image.variables, (settings.get("WorkingDir") or "").strip("/"))
    scripts: dict[str, str] = {}  # The text that may set PYTHONPATH, by its source.
    while words:
        word, *words = words
        name, program = posixpath.basename(word), _find_program(files, launch, word)
        if assignment := re.fullmatch(r"(\w+)=([^$]*)", word):
            launch.variables[assignment[1]] = assignment[2]
        elif name in _WRAPPERS:
            continue
        elif _PYTHON.fullmatch(name) and program:
            return _with_arguments(files, launch._replace(python=program), words)
        elif name in _SHELLS and words[1:] and words[0] == "-c":
            scripts["-c"], words = words[1], _simple_command(words[1])
        elif name in _SHELLS:
            words = [word for word in words if not word.startswith("-")]
            script = launch.path_of(words[0]) if words else ""
            scripts[script] = files.text(script)
            # The rest is run only if the script passes it on, as NVIDIA's entry point does.
            words, launch = words[1:], launch._replace(is_certain=False)
        elif program and program not in scripts and files.text(program).startswith("#!"):
            scripts[program] = files.text(program)
            words = [*scripts[program].splitlines()[0][2:].split(), f"/{program}", *words]
        else:
            break
        launch = launch._replace(script_folders=_assigned_folders(launch, *scripts.values()))
    pythons = (_find_program(files, launch, name) for name in ("python3", "python"))
    return launch._replace(python=next(filter(None, pythons), None), is_certain=False)


def _find_program(files: Filesystem, launch: Launch, word: str) -> str | None:
    folders = [""] if "/" in word else launch.variables.get("PATH", USUAL_PATH).split(":")
    paths = (launch.path_of(posixpath.join(folder, word)) for folder in folders)
    return next(filter(files.is_file, paths), None)


def _simple_command(line: str) -> list[str]:
    """Split a shell's command line into words. Return none if it is more than one command."""
    try:
        return [] if re.search(r"[;&|\n`(]", line) else shlex.split(line)
    except ValueError:
        return []


def _assigned_folders(launch: Launch, *scripts: str) -> tuple[str, ...]:
    """List the folders that shell code spells out in its assignments to PYTHONPATH."""
    values = re.findall(r"(?m)^[^#\n]*\bPYTHONPATH=([^\s;]*)", "\n".join(scripts))
    entries = (entry for value in values for entry in re.split(r"[:\"']|\$\{.*?\}+|\$\w+", value))
    return tuple(launch.path_of(entry) for entry in entries if entry)


def _with_arguments(files: Filesystem, launch: Launch, words: list[str]) -> Launch:
    """Read the interpreter's options, and find the folder that it puts first on its path."""
    flags, first, rest = "", launch.working_folder, iter(words)
    for word in rest:
        if not word.startswith("-"):
            first = posixpath.dirname(files.real(launch.path_of(word)))
            break
        # These four take a value, either in the same word or in the next.
        letters, *option = re.split("([cmWX])", word[1:], maxsplit=1)
        flags += letters
        if option and option[0] in "cm":
            break
        if option and not option[1]:
            next(rest, None)
    return launch._replace(flags=flags, first_folder=first)
