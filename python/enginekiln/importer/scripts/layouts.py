"""Reads a script's text to work out where it expects the engine, and where its own files.

A script is written for one image, whose layout we do not know. So this module proposes layouts, the
likeliest first, and the script is run in each until one works.
"""

import posixpath
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from enginekiln.engines.engine import Engine
from enginekiln.importer.scripts.script_inputs import ScriptInputs

# The folder in the sandbox for all that enginekiln itself puts there.
RUN_FOLDER = "/run/enginekiln"
PYTHON = "python{}.{}".format(*sys.version_info)
_ABSOLUTE = re.compile(r"(?<![\w.})\]/~*:])(?::?-(?=/)|[ab](?=/usr/|/opt/))?((?:/[\w.+@*-]+)+)")
_ASSIGNMENT = re.compile(
    r"(\w+)(?:: *\w+)? *=[^\n/]{0,80}?(?<![\w.})\]/~*])(?:(?<=:)-)?(/[\w./+@*-]+)"
)
_USUAL_SITES = tuple(
    f"{prefix}/lib/{python}/{kind}-packages"
    for python in (PYTHON, "python3.12")
    for prefix, kind in (("/usr/local", "dist"), ("/opt/venv", "site"), ("/usr/local", "site"))
)
TAKES_ARGUMENT = re.compile(r"argv\[1|add_argument\(\s*[\"']\w|\$\{?1\b")
# These belong to the host, or to the sandbox itself.
_RESERVED = re.compile(
    rf"({RUN_FOLDER}|/dev|/proc|/sys|(/usr)?/(s?bin|lib|lib64|libexec|share))(/|$)"
)
# In such a path, a folder with the engine's name holds its caches or logs, and not its code.
_DATA_FOLDER = re.compile(r"/\.|^/(var|run|etc)/|(?<![a-z])(caches?|logs?)(?![a-z])", re.I)
_MAX_PLACES, _MAX_LENGTH = 8, 255


class EnginePlace(NamedTuple):
    """A fixed path at which the copy of the engine is mounted."""

    path: str
    is_package: bool = False  # Whether the path is the package's own folder, and not its parent.


_DEFAULT_PLACE = EnginePlace(f"{RUN_FOLDER}/lib/{PYTHON}/site-packages")
_IN_REPOSITORY = EnginePlace(f"{RUN_FOLDER}/repository/python")


class Layout(NamedTuple):
    """One guess at how the script's image is laid out."""

    places: tuple[EnginePlace, ...]
    is_guess: bool = False  # Whether the script's paths may mean something other than the engine.
    passed_path: str = ""  # Passed as the first argument, and in variables such as VLLM_ROOT.
    runs_there: bool = False  # Whether the script runs in that path, and not in its own folder.

    @property
    def site(self) -> str:
        """The folder that serves as site-packages."""
        return next(place.path for place in (*self.places, _DEFAULT_PLACE) if not place.is_package)


def absolute_paths(text: str) -> list[str]:
    """List the absolute paths in a script, with those built on a variable, like `$ROOT/a.py`."""
    text = re.sub(r"(?:~|\$HOME|\$\{HOME\})/", "/root/", text)
    paths = _ABSOLUTE.findall(text)
    for variable, start in dict.fromkeys(_ASSIGNMENT.findall(text)):
        joined = rf"\b{variable}\b[\"'}})]*(?:/| *[/+,] *f?[\"']/?)([\w.+@*/-]+)"
        paths += [f"{start.rstrip('/')}/{rest}" for rest in re.findall(joined, text)]
    plain = (re.sub(r"python[\d.]*\*[\d.*]*", PYTHON, path).rstrip("./") for path in paths)
    return list(filter(_is_free, dict.fromkeys(plain)))


def _is_free(path: str) -> bool:
    """Say whether the sandbox can put a file at this path."""
    return 0 < len(path) < _MAX_LENGTH and not _RESERVED.match(path) and "/../" not in f"{path}/"


def candidate_layouts(
    engine: Engine, paths: list[str], engine_files: Collection[str]
) -> Iterator[Layout]:
    """Yield the layouts to try for a script that names `paths`, the likeliest first.

    An image holds the engine once, so a script that lists several paths gets one at a time.
    """
    in_python = engine.repository_path(f"{engine.package}/").startswith("python/")
    known = [place for path in paths if (place := engine_place(engine, path, engine_files))]
    usual = (*engine.image_paths, *_USUAL_SITES)
    starts = tuple(p.partition("*")[0] for p in paths if p.partition("*")[0] != "/")
    known += [EnginePlace(site) for site in usual if site.startswith(starts)]
    known = list(dict.fromkeys(known))[:_MAX_PLACES] or [_DEFAULT_PLACE]
    guessed = [
        place
        for path in (*paths, *(["/app/" + engine.package] if "/app" in paths else []))
        if (named := re.match(rf"[^*]*?/{engine.package}(?=/|$)", path))
        and not _DATA_FOLDER.search(named[0])
        and not any(f"{path}/".startswith(f"{place.path}/") for place in known)
        for place in (EnginePlace(named[0], True), EnginePlace(named[0] + "/python" * in_python))
    ]
    guessed = list(dict.fromkeys(guessed))[:_MAX_PLACES]
    yield from (Layout((place,)) for place in known)
    yield from (Layout((place,), is_guess=True) for place in guessed)
    first = Layout((known[0],), is_guess=True)
    passed = (f"{first.site}/{engine.package}", first.site)
    explicit = [first._replace(passed_path=path) for path in passed]
    if in_python:
        repository = posixpath.dirname(_IN_REPOSITORY.path)
        explicit.append(Layout((_IN_REPOSITORY,), is_guess=True, passed_path=repository))
    yield from explicit
    yield from (layout._replace(runs_there=True) for layout in explicit)
    # Last, all paths at once, as in an image with an editable install.
    apart = [p for p in known if not any(p.path.startswith(f"{o.path}/") for o in known)]
    yield Layout(tuple(apart))
    yield from (Layout((*apart, place), is_guess=True) for place in guessed)


def engine_place(engine: Engine, path: str, engine_files: Collection[str]) -> EnginePlace | None:
    """Return where the engine is installed, if a path that the script names leaves no doubt."""
    pattern = rf".*?/(site-packages|dist-packages|python(?=/{engine.package}(/|$)))"
    if site := re.match(pattern, path):
        return EnginePlace(site[0].replace("*", "any"))
    parts = path.split("/")
    for at in range(2, len(parts) - 1):
        parent = "/".join(parts[:at])
        is_plausible = not _DATA_FOLDER.search(parent) and "*" not in parent
        if is_plausible and "/".join(parts[at:]) in engine_files:
            # A folder such as /app holds other things too, so mount only the package in it.
            if parts[at] == engine.package and engine.package not in parts[at - 1]:
                return EnginePlace(f"{parent}/{engine.package}", is_package=True)
            return EnginePlace(parent)
    return None


def variables(text: str, engine: Engine, layout: Layout) -> dict[str, str]:
    """Find the script's variables for the engine's folder or site-packages, and give values."""
    stem = engine.package.upper()
    place = r"(?:ROOT|DIR|PATH|HOME|SRC|PKG|PACKAGE|BASE|LOCATION)"
    names = re.findall(rf"\b(?:[A-Z0-9]+_)*{stem}(?:_(?:{place}|INSTALL|SOURCE))*_{place}\b", text)
    sites = re.findall(r"\b(?:[A-Z0-9]+_)*(?:SITE|DIST)_?(?:PACKAGES|PKGS?)(?:_DIR)?\b", text)
    # Leave out the variables that name a cache, or that have one as their default.
    names = [name for name in names if not re.search(rf"{name}\b.{{0,40}}[/.]cache\b", text)]
    names = [name for name in names if not _DATA_FOLDER.search(name)]
    return dict.fromkeys(names, layout.passed_path) | dict.fromkeys(sites, layout.site)


def expected_copies(engine: Engine, paths: list[str], inputs: ScriptInputs) -> dict[str, str]:
    """Map each fixed path to which a Dockerfile would have copied one of the script's files."""
    folder = posixpath.dirname(inputs.script)
    nearest = sorted(inputs.files, key=lambda name: (not name.startswith(f"{folder}/"), len(name)))
    endings: dict[str, str] = {}
    for name in nearest:
        parts = name.split("/")
        for end in range(len(parts), 1, -1):
            for at in range(end):
                endings.setdefault("/".join(parts[at:end]), "/".join(parts[:end]))
    copied_from: dict[str, str] = {}
    for path in (path for path in paths if "-packages" not in path):
        parts = path.split("/")
        tails = ("/".join(parts[at:]) for at in range(1, len(parts)))
        if tail := next(filter(endings.__contains__, tails), ""):
            start, own_path = path.removesuffix(f"/{tail}"), endings[tail]
            # Inside the package's folder, it would be the engine's file of that name.
            if f"/{engine.package}/" not in f"{start}/":
                copied_from[path] = own_path
                # Copy its whole folder, so that a helper finds its own neighbours there too.
                copied_from.setdefault(start, own_path.removesuffix(f"/{tail}"))
        elif re.fullmatch(r"\*\.\w+", parts[-1]) and engine.package not in parts:
            copied_from.setdefault(posixpath.dirname(path), folder)
    for path, name in inputs.renamed.items():
        if "-packages" not in path and f"/{engine.package}/" not in path:
            copied_from[path] = name
    return {
        path + name.removeprefix(own_path): name
        for path, own_path in sorted(copied_from.items())
        for name in nearest
        if path and "*" not in path and f"{name}/".startswith(f"{own_path}/")
        if _is_free(path + name.removeprefix(own_path))
    }


def working_folders(inputs: ScriptInputs) -> list[str]:
    """List working folders to try: where most relative paths fit, and then the script's own."""
    words = set(re.findall(r"(?<![^\s\"'=<])[\w.][\w./+@-]*", inputs.text))
    parents = {str(parent) for name in inputs.files for parent in PurePosixPath(name).parents}
    # The script and its own folders fit from everywhere, so they do not count.
    present = {p for p in (*inputs.files, *parents) if not f"{inputs.script}/".startswith(f"{p}/")}

    def found(folder: str) -> int:
        paths = {posixpath.normpath(f"{folder}/{word}") for word in words if word.strip("./")}
        return len(paths & present)

    folders = list(map(str, PurePosixPath(inputs.script).parents[:-1]))
    return list(dict.fromkeys([max(folders, key=found), folders[0]]))


def paths_for_missed_files(paths: list[str], inputs: ScriptInputs, missed: str) -> list[str]:
    """Propose more paths for the script's files, after it reported that it `missed` one."""
    names = set(map(posixpath.basename, inputs.files))
    lost = [path for path in absolute_paths(missed) if posixpath.basename(path) in names]
    folders = [folder for folder in paths if any(path.startswith(f"{folder}/") for path in lost)]
    all_words = re.findall(r"[\w./+-]+", inputs.text)
    words = [word.strip("/") for word in all_words if posixpath.basename(word) in names]
    return list(filter(_is_free, (f"{folder}/{word}" for folder in folders for word in words)))
