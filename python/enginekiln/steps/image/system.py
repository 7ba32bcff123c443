"""Builds an image's bottom layers from conda packages: a minimal system, and Python with GCC."""

import re
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from enginekiln.fetch.pin import Pin
from enginekiln.steps.image import bytecode, conda, serve_or_run
from enginekiln.steps.image.installing import PREFIX, Scheme
from enginekiln.steps.image.layer import Entry, LayerFiles, LayerKind, write_layer_set

HOME, USER = "cache", "enginekiln"
SERVE_OR_RUN = f"{PREFIX}/bin/serve-or-run"
WORLD_WRITABLE = Entry(0o1777)
HOME_FOLDERS, TEMPORARY_FOLDERS = (HOME, f"{HOME}/.cache"), ("tmp", "var/tmp")
FOLDER_LINKS = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")} | {
    # The engines' guides mount the host's models below /root/.cache.
    "root/.cache": f"/{HOME}/.cache",
}
# The members of conda packages that the system layer takes, and the folder that each goes to.
# A pattern's group is the path inside that folder.
_SYSTEM_FILES = {
    r"[^/]+/sysroot/lib64/([^/]+\.so\.\d+|gconv/.*|locale/C\.utf8/.*)": "usr/lib64/",
    r"[^/]+/sysroot/(usr/bin/(?:getconf|getent|ldd|locale)|usr/sbin/ldconfig)": "",
    r"lib/([^/]+\.so(?:\.\d+)+)": "usr/lib64/",
    r"share/(terminfo/\w+/xterm[^/]*)": "usr/share/",
    r"bin/((?!pcre2)[^/]+)": "usr/bin/",
}
# The members that the Python layer leaves out.
_UNUSED = re.compile(
    r"share/(doc|info|man|locale)/|(.*/)?(__pycache__|lto-dump|[^/]*-lto-dump)(/|$)"
    r"|[^/]+/sysroot/(lib64/(gconv|locale)|usr/(lib(64)?/(gconv|locale)|s?bin|libexec|share))/"
    r"|lib/python3\.\d+/(test|idlelib|tkinter|turtledemo)/|lib/python3\.\d+/.*/libpython[^/]*\.a$"
)
COMPILERS = {"cc": "gcc", "c++": "g++"} | {
    n: n for n in ("gcc", "g++", "ar", "as", "ld", "objdump")
}
_ETC_FILES = {
    "etc/passwd": "root:x:0:0:root:/cache:/bin/sh\nnobody:x:65534:65534::/cache:/bin/sh\n",
    "etc/group": "root:x:0:\nnobody:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/ld.so.conf": "include ld.so.conf.d/*.conf\n",
    "etc/os-release": "ID=enginekiln\nNAME=enginekiln\n",
}
# Triton runs `ldconfig -p`, which fails with no cache. NVIDIA's runtime writes the real one.
_EMPTY_LIBRARY_CACHE = b"glibc-ld.so.cache1.1" + struct.pack("<2IB19x", 0, 1, 2) + b"\0"


def _files_of(
    archives: Mapping[Pin, Path], prefix: str, place: Callable[[str], str | None]
) -> LayerFiles:
    with ThreadPoolExecutor(2) as pool:
        paths = [archives[pin] for pin in sorted(archives, key=lambda pin: pin.name)]
        each = pool.map(lambda path: conda.files_of(path, prefix, place), paths)
        return {path: entry for files in each for path, entry in files.items()}


def _place_in_system(name: str) -> str | None:
    found = ((folder, re.fullmatch(pattern, name)) for pattern, folder in _SYSTEM_FILES.items())
    return next((folder + match[1] for folder, match in found if match), None)


def write_system(archives: Mapping[Pin, Path], folder: Path) -> None:
    """Write the layer with glibc, a shell and /etc, for an image that has no base."""
    files = _files_of(archives, "usr", _place_in_system)
    links = FOLDER_LINKS | {
        "usr/lib/locale": "../lib64/locale",
        "etc/ssl/certs/ca-certificates.crt": f"/{PREFIX}/ssl/cacert.pem",
    }
    loaders = (path.removeprefix("usr/") for path in files if "/ld-linux" in path)
    links |= {loader.replace("lib64", "usr/lib"): f"../{loader}" for loader in loaders}
    links |= {"usr/bin/sh": "bash"} if "usr/bin/bash" in files else {}
    files |= {path: Entry.link_to(target) for path, target in links.items()}
    files |= {path: Entry.file(text.encode()) for path, text in _ETC_FILES.items()}
    files["etc/ld.so.cache"] = Entry.file(_EMPTY_LIBRARY_CACHE)
    files |= dict.fromkeys(("dev", "etc/ld.so.conf.d", "proc", "run", "sys"), Entry())
    files |= dict.fromkeys(TEMPORARY_FOLDERS, WORLD_WRITABLE)
    write_layer_set(folder, {LayerKind.SYSTEM: files}, pins=archives)


def write_python(archives: Mapping[Pin, Path], python: Path, folder: Path) -> None:
    """Write the layer with Python, the compilers that Triton needs, and the entry point."""
    files = _files_of(archives, PREFIX, lambda n: None if _UNUSED.match(n) else f"{PREFIX}/{n}")
    (gcc,) = (p for p in files if re.fullmatch(rf"{PREFIX}/bin/\w+-conda-linux-gnu-gcc", p))
    for name, program in COMPILERS.items():
        target = gcc.rpartition("/")[2].removesuffix("gcc") + program
        files[f"{PREFIX}/bin/{name}"] = Entry.link_to(target)
    script = f"#!/{Scheme().python} -IS\n".encode() + Path(serve_or_run.__file__).read_bytes()
    files[SERVE_OR_RUN] = Entry.file(script, executable=True)
    files |= dict.fromkeys(HOME_FOLDERS, WORLD_WRITABLE)
    files |= bytecode.compiled(files, python)
    write_layer_set(folder, {LayerKind.PYTHON: files}, pins=archives)
