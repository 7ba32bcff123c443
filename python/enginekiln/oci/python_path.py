"""Works out the `sys.path` of an image's Python, and which folder it imports a module from.

This follows Python's `site` module over the image's list of files, so it works for any CPU.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache

from enginekiln.oci.filesystem import Filesystem
from enginekiln.oci.launch import Launch, launch_of

_MODULE_SUFFIX = re.compile(r"\.(pyc?|([\w-]+\.)?so)")
# The usual ways in which a line of code in a .pth file changes the path.
_PATH_CALL = re.compile(r"(?:path\.(insert\(0,|append\()|addsitedir\()\s*r?['\"]([^'\"]+)['\"]\)")


@cache
def search_paths(files: Filesystem, site: str = "") -> Sequence[Sequence[str]]:
    """Return each `sys.path` that the image may start with, without the standard library.

    There are several if a script or the user starts Python, and the plainest comes first. If the
    image's own Python does not read the folder `site`, they are those of the Python that does.
    """
    launch = launch_of(files)
    sites = _site_folders(files, launch) if launch.python else []
    if site and site not in _path(files, launch, sites):
        sites = [site]
    path = _path(files, launch, sites)
    if launch.is_certain:
        return [path]
    firsts = [*launch.script_folders, *([] if _is_safe(launch) else [launch.working_folder])]
    return [path, *([files.real(first), *path] for first in firsts)]


def provider(files: Filesystem, path: Sequence[str], source: str) -> str | None:
    """Return the folder of `path` from which Python takes a file such as `vllm/engine.py`.

    The first folder with the file's outermost regular package decides, whether or not that copy
    has the file. Folders with no `__init__` are namespace packages, which do not hide one another.
    """
    parent = ""
    for part in source.removesuffix(".py").split("/"):
        for folder in path:
            here = posixpath.join(folder, parent)
            if _has_module(files, f"{here}/{part}", "__init__") or _has_module(files, here, part):
                return folder
        parent = posixpath.join(parent, part)
    return None


@cache
def _has_module(files: Filesystem, folder: str, name: str) -> bool:
    entries = (entry for entry in files.names_in(folder) if entry.startswith(f"{name}."))
    modules = (entry for entry in entries if _MODULE_SUFFIX.fullmatch(entry, len(name)))
    return any(files.is_file(f"{folder}/{entry}") for entry in modules)


def _variable(launch: Launch, name: str) -> str:
    """Return one of Python's own variables, which the options -E and -I make it ignore."""
    return "" if {"E", "I"} & set(launch.flags) else launch.variables.get(name, "")


def _is_safe(launch: Launch) -> bool:
    """Say whether Python leaves the working folder and the script's folder off its path."""
    return bool({"P", "I"} & set(launch.flags) or _variable(launch, "PYTHONSAFEPATH"))


def _path(files: Filesystem, launch: Launch, sites: list[str]) -> list[str]:
    """Put together the first folder, PYTHONPATH, the site folders and their .pth files."""
    given = _variable(launch, "PYTHONPATH")
    path = [launch.path_of(entry) for entry in given.split(":")] if given else []
    for site in sites:
        path.append(site)
        names = sorted(name for name in files.names_in(site) if re.fullmatch(r"[^.].*\.pth", name))
        for line in (line for name in names for line in files.text(f"{site}/{name}").splitlines()):
            if line.startswith(("import ", "import\t")):
                for call, folder in _PATH_CALL.findall(line):
                    path.insert(0 if "insert" in call else len(path), launch.path_of(folder))
            elif line.strip() and not line.startswith("#"):
                path.append(posixpath.normpath(posixpath.join("/", site, line.rstrip())))
    if launch.first_folder is not None and not _is_safe(launch):
        path.insert(0, launch.first_folder)
    return list(dict.fromkeys(map(files.real, path)))


def _site_folders(files: Filesystem, launch: Launch) -> list[str]:
    """List the site folders of the launch's Python, in the order in which it reads them."""
    python = str(launch.python)
    environment = posixpath.dirname(posixpath.dirname(python))
    lines = (line.partition("=") for line in files.text(f"{environment}/pyvenv.cfg").splitlines())
    venv = {key.strip().lower(): value.strip() for key, _, value in lines}
    program = posixpath.split(files.real(python))
    prefix = posixpath.dirname(venv.get("home", program[0])).strip("/")
    prefix = _variable(launch, "PYTHONHOME").partition(":")[0].strip("/") or prefix
    names = [program[1], *sorted(files.names_in(f"{environment if venv else prefix}/lib"))]
    version = next((name for name in names if re.fullmatch(r"python3\.\d+", name)), "python3")
    folders = list(_sites_below(files, environment, version)) if venv else []
    if venv.get("include-system-site-packages", "true").lower() == "true":
        if not ({"s", "I"} & set(launch.flags) or _variable(launch, "PYTHONNOUSERSITE")):
            base = launch.variables.get("PYTHONUSERBASE") or f"{_home(files, launch)}/.local"
            folders.append(launch.path_of(f"{base}/lib/{version}/site-packages"))
        folders += _sites_below(files, prefix, version)
    return [files.real(folder) for folder in folders if files.node(folder)]


def _sites_below(files: Filesystem, prefix: str, version: str) -> Iterator[str]:
    """Yield the site folders of a prefix. Debian and Fedora each changed those of /usr."""
    debians = [f"{prefix}/{x}/dist-packages" for x in (f"local/lib/{version}", "lib/python3")]
    if prefix != "usr" or not any(map(files.node, debians)):
        prefixes = ("usr/local", "usr") if prefix == "usr" else (prefix,)
        yield from (f"{p}/{x}/{version}/site-packages" for p in prefixes for x in ("lib64", "lib"))
    yield from (*debians, f"{prefix}/lib/{version}/dist-packages")


def _home(files: Filesystem, launch: Launch) -> str:
    """Return HOME, which a container runtime takes from /etc/passwd unless the image sets it."""
    if home := launch.variables.get("HOME"):
        return home
    user = ((files.image.config.get("config") or {}).get("User") or "0").partition(":")[0]
    for row in (line.split(":") for line in files.text("etc/passwd").splitlines()):
        if len(row) == 7 and user in (row[0], row[2]):
            return row[5]
    return "/root" if user in ("0", "root") else "/"
