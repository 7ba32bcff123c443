"""Where a script expects the engine, and its own files."""

import posixpath
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from enginekiln.engines.engine import Engine
from enginekiln.importer.scripts.belongings import Belongings

OURS = "/run/enginekiln"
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
_TAKES_ARGUMENT = re.compile(r"argv\[1|add_argument\(\s*[\"']\w|\$\{?1\b")
# These belong to the host, or to the sandbox itself.
_RESERVED = re.compile(rf"({OURS}|/dev|/proc|/sys|(/usr)?/(s?bin|lib|lib64|libexec|share))(/|$)")
# Programs keep what they make in folders of their own name there.
_STATE = re.compile(r"/\.|^/(var|run|etc)/|(?<![a-z])(caches?|logs?)(?![a-z])", re.I)
_MAX_PLACES, _MAX_LENGTH = 8, 255


class Place(NamedTuple):
    """A fixed path at which the copy of the engine appears."""

    path: str
    is_package: bool = False  # Otherwise it holds the package.


_NOWHERE = Place(f"{OURS}/lib/{PYTHON}/site-packages")
_IN_REPOSITORY = Place(f"{OURS}/repository/python")


class Reading(NamedTuple):
    """One way to understand a script. Each is tried in turn."""

    places: tuple[Place, ...]
    is_guess: bool = False
    # What variables such as `VLLM_ROOT`, and a first argument, are set to.
    told: str = ""
    inside: bool = False  # It runs there, not in its own folder.

    @property
    def site(self) -> str:
        return next(place.path for place in (*self.places, _NOWHERE) if not place.is_package)


def absolute_paths(text: str) -> list[str]:
    """In their order, with those that are joined to a variable, as in `$ROOT/engine.py`."""
    text = re.sub(r"(?:~|\$HOME|\$\{HOME\})/", "/root/", text)
    paths = _ABSOLUTE.findall(text)
    for variable, start in dict.fromkeys(_ASSIGNMENT.findall(text)):
        joined = rf"\b{variable}\b[\"'}})]*(?:/| *[/+,] *f?[\"']/?)([\w.+@*/-]+)"
        paths += [f"{start.rstrip('/')}/{rest}" for rest in re.findall(joined, text)]
    plain = (re.sub(r"python[\d.]*\*[\d.*]*", PYTHON, path).rstrip("./") for path in paths)
    return list(filter(_is_free, dict.fromkeys(plain)))


def _is_free(path: str) -> bool:
    """Whether the sandbox can put something there."""
    return 0 < len(path) < _MAX_LENGTH and not _RESERVED.match(path) and "/../" not in f"{path}/"


def readings(engine: Engine, paths: list[str], staged: Collection[str]) -> Iterator[Reading]:
    """An image holds the engine once, so a script that lists several paths gets one at a time."""
    in_python = engine.repository_path(f"{engine.package}/").startswith("python/")
    known = [place for path in paths if (place := installation(engine, path, staged))]
    usual = (*engine.image_paths, *_USUAL_SITES)
    starts = tuple(p.partition("*")[0] for p in paths if p.partition("*")[0] != "/")
    known += [Place(site) for site in usual if site.startswith(starts)]
    known = list(dict.fromkeys(known))[:_MAX_PLACES] or [_NOWHERE]
    guessed = [
        place
        for path in (*paths, *(["/app/" + engine.package] if "/app" in paths else []))
        if (named := re.match(rf"[^*]*?/{engine.package}(?=/|$)", path))
        and not _STATE.search(named[0])
        and not any(f"{path}/".startswith(f"{place.path}/") for place in known)
        for place in (Place(named[0], True), Place(named[0] + "/python" * in_python))
    ]
    guessed = list(dict.fromkeys(guessed))[:_MAX_PLACES]
    yield from (Reading((place,)) for place in known)
    yield from (Reading((place,), is_guess=True) for place in guessed)
    first = Reading((known[0],), is_guess=True)
    told = [first._replace(told=f"{first.site}/{engine.package}"), first._replace(told=first.site)]
    if in_python:
        told.append(Reading((_IN_REPOSITORY,), True, posixpath.dirname(_IN_REPOSITORY.path)))
    yield from told
    yield from (reading._replace(inside=True) for reading in told)
    # As in an image with an editable install.
    apart = [p for p in known if not any(p.path.startswith(f"{o.path}/") for o in known)]
    yield Reading(tuple(apart))
    yield from (Reading((*apart, place), is_guess=True) for place in guessed)


def installation(engine: Engine, path: str, staged: Collection[str]) -> Place | None:
    """Where the engine is, if the path leaves no doubt."""
    if site := re.match(
        rf".*?/(site-packages|dist-packages|python(?=/{engine.package}(/|$)))", path
    ):
        return Place(site[0].replace("*", "any"))
    parts = path.split("/")
    for at in range(2, len(parts) - 1):
        holder = "/".join(parts[:at])
        if "/".join(parts[at:]) in staged and not _STATE.search(holder) and "*" not in holder:
            # A folder such as /app has other things in it.
            if parts[at] == engine.package and engine.package not in parts[at - 1]:
                return Place(f"{holder}/{engine.package}", is_package=True)
            return Place(holder)
    return None


def takes_argument(text: str) -> bool:
    return bool(_TAKES_ARGUMENT.search(text))


def variables(text: str, engine: Engine, reading: Reading) -> dict[str, str]:
    stem = engine.package.upper()
    place = r"(?:ROOT|DIR|PATH|HOME|SRC|PKG|PACKAGE|BASE|LOCATION)"
    own = re.findall(rf"\b(?:[A-Z0-9]+_)*{stem}(?:_(?:{place}|INSTALL|SOURCE))*_{place}\b", text)
    sites = re.findall(r"\b(?:[A-Z0-9]+_)*(?:SITE|DIST)_?(?:PACKAGES|PKGS?)(?:_DIR)?\b", text)
    # Some name a cache, or have one as their default.
    own = [name for name in own if not re.search(rf"{name}\b.{{0,40}}[/.]cache\b", text)]
    told = dict.fromkeys((name for name in own if not _STATE.search(name)), reading.told)
    return told | dict.fromkeys(sites, reading.site)


def own_files(engine: Engine, paths: list[str], own: Belongings) -> dict[str, str]:
    """The fixed paths to which a Dockerfile would copy a script's files, and which file each is."""
    folder = posixpath.dirname(own.script)
    nearest = sorted(own.files, key=lambda name: (not name.startswith(f"{folder}/"), len(name)))
    endings: dict[str, str] = {}
    for name in nearest:
        parts = name.split("/")
        for end in range(len(parts), 1, -1):
            for at in range(end):
                endings.setdefault("/".join(parts[at:end]), "/".join(parts[:end]))
    sources: dict[str, str] = {}
    for path in (path for path in paths if "-packages" not in path):
        parts = path.split("/")
        tails = ("/".join(parts[at:]) for at in range(1, len(parts)))
        if tail := next(filter(endings.__contains__, tails), ""):
            start, source = path.removesuffix(f"/{tail}"), endings[tail]
            # Otherwise it is the engine's file of that name.
            if f"/{engine.package}/" not in f"{start}/":
                sources[path] = source
                # A helper finds its own neighbours there too.
                sources.setdefault(start, source.removesuffix(f"/{tail}"))
        elif re.fullmatch(r"\*\.\w+", parts[-1]) and engine.package not in parts:
            sources.setdefault(posixpath.dirname(path), folder)
    for path, name in own.renamed.items():
        if "-packages" not in path and f"/{engine.package}/" not in path:
            sources[path] = name
    return {
        path + name.removeprefix(source): name
        for path, source in sorted(sources.items())
        for name in nearest
        if path and "*" not in path and f"{name}/".startswith(f"{source}/")
        if _is_free(path + name.removeprefix(source))
    }


def working_folders(own: Belongings) -> list[str]:
    """Its own, after one above it from which more of its relative paths lead to its files."""
    words = set(re.findall(r"(?<![^\s\"'=<])[\w.][\w./+@-]*", own.text))
    present = {*own.files, *(str(up) for name in own.files for up in PurePosixPath(name).parents)}

    def found(folder: str) -> int:
        paths = {posixpath.normpath(f"{folder}/{word}") for word in words if word.strip("./")}
        return sum(
            path in present and not f"{own.script}/".startswith(f"{path}/") for path in paths
        )

    folders = list(map(str, PurePosixPath(own.script).parents[:-1]))
    return list(dict.fromkeys([max(folders, key=found), folders[0]]))


def rearranged(paths: list[str], own: Belongings, missed: str) -> list[str]:
    """More paths of its own files, for a script that says it `missed` one in a folder it names."""
    names = set(map(posixpath.basename, own.files))
    lost = [path for path in absolute_paths(missed) if posixpath.basename(path) in names]
    folders = [folder for folder in paths if any(path.startswith(f"{folder}/") for path in lost)]
    words = [
        w.strip("/") for w in re.findall(r"[\w./+-]+", own.text) if posixpath.basename(w) in names
    ]
    return list(filter(_is_free, (f"{folder}/{word}" for folder in folders for word in words)))
