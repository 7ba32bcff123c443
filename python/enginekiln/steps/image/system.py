"""The steps that pack conda packages: a minimal system, Python with GCC, and more programs."""

import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from enginekiln.fetch.pin import Pin, read_lock
from enginekiln.steps.image import bytecode, conda, serve_or_run
from enginekiln.steps.image.installing import PREFIX, Scheme
from enginekiln.steps.image.layer import Entry, LayerKind

# The one folder that a container writes to. A runtime makes the parents of a mount for root, so the
# models, which users mount, are kept outside HOME.
CACHE, USER = "cache", "enginekiln"
HOME, MODELS = f"{CACHE}/home", f"{CACHE}/.cache/huggingface"
WRITABLE_FOLDERS = (CACHE, HOME, f"{HOME}/.cache", f"{CACHE}/.cache")
WORLD_WRITABLE = Entry(0o1777)
SERVE_OR_RUN = f"{PREFIX}/bin/serve-or-run"
# A lane's own packages are resolved apart from ours, so that neither holds the other back.
PACKAGES_PREFIX = f"{PREFIX}-packages"
# The members of conda packages that the system layer takes, and the folder that each goes to.
# A pattern's group is the path inside that folder.
_SYSTEM_FILES = {
    r"[^/]+/sysroot/lib64/([^/]+\.so\.\d+|gconv/.*|locale/C\.utf8/.*)": "usr/lib64/",
    r"[^/]+/sysroot/usr/lib64/(gconv/.*|locale/C\.utf8/.*)": "usr/lib64/",
    r"[^/]+/sysroot/(?:usr/)?(bin/(?:getconf|getent|ldd|locale)|sbin/ldconfig)": "usr/",
    r"lib/([^/]+\.so(?:\.\d+)+)": "usr/lib64/",
    r"share/(terminfo/\w+/xterm[^/]*)": "usr/share/",
    r"bin/((?!pcre2)[^/]+)": "usr/bin/",
}
# The same for the tools. Their programs are not in `bin`, where they would hide those of a base.
_TOOL_FILES = {
    r"bin/(curl|numactl|numastat|tar)": f"{PREFIX}/tools/",
    r"lib/((?!libxcb-|libicu(?:i18n|io|t))[^/]+\.so(?:\.\d+)+)": f"{PREFIX}/lib/",
}
# What servers expect the system to have: those programs, and the libraries that wheels link to.
_EXPECTED = rf"({PREFIX}/(tools/.*|lib/lib(gomp|numa|Xau|xcb|Xdmcp|z)\.so\.\d+))"
_DOCUMENTS = r"share/(doc|info|man|locale)/"
# The members that the Python layer leaves out.
_UNUSED = re.compile(
    rf"{_DOCUMENTS}|(.*/)?(__pycache__|lto-dump|[^/]*-lto-dump)(/|$)"
    r"|[^/]+/sysroot/(lib64/(gconv|locale)|usr/(lib(64)?/(gconv|locale)|s?bin|libexec|share))/"
    r"|lib/python3\.\d+/(test|idlelib|tkinter|turtledemo)/|lib/python3\.\d+/.*/libpython[^/]*\.a$"
)
COMPILERS = {"cc": "gcc", "c++": "g++"} | {
    n: n for n in ("gcc", "g++", "ar", "as", "ld", "objdump")
}
_ETC_FILES = {
    "etc/passwd": f"root:x:0:0:root:/{HOME}:/bin/sh\nnobody:x:65534:65534::/{HOME}:/bin/sh\n",
    "etc/group": "root:x:0:\nnobody:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n::1 localhost\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/ld.so.conf": "include ld.so.conf.d/*.conf\n",
    "etc/os-release": "ID=enginekiln\nNAME=enginekiln\n",
}
# Triton runs `ldconfig -p`, which fails with no cache. NVIDIA's runtime writes the real one.
_EMPTY_LIBRARY_CACHE = b"glibc-ld.so.cache1.1" + struct.pack("<2IB19x", 0, 1, 2) + b"\0"


def _opened(lock: Path, archives: Sequence[Path], zstd: Path) -> dict[Pin, Path]:
    os.environ["ENGINEKILN_ZSTD"] = str(zstd.absolute() / "bin/zstd")
    return dict(zip(read_lock(lock), archives, strict=True))


def _placing(folders: dict[str, str]) -> conda.Place:
    def place(name: str) -> str | None:
        found = ((folder, re.fullmatch(pattern, name)) for pattern, folder in folders.items())
        return next((folder + match[1] for folder, match in found if match), None)

    return place


def pack_system(*, lock: Path, archives: Sequence[Path], zstd: Path, out: Path) -> None:
    """Write the layer with glibc, a shell and /etc, for an image that has no base."""
    installed = conda.install(_opened(lock, archives, zstd), "usr", _placing(_SYSTEM_FILES))
    files = installed.files
    links = {name: f"usr/{name}" for name in ("bin", "sbin", "lib", "lib64")} | {
        "usr/lib/locale": "../lib64/locale",
        # The engines' guides mount the host's models below /root/.cache.
        "root/.cache": f"/{CACHE}/.cache",
    }
    loaders = (path.removeprefix("usr/") for path in files if "/ld-linux" in path)
    links |= {loader.replace("lib64", "usr/lib"): f"../{loader}" for loader in loaders}
    files |= {path: Entry.link_to(target) for path, target in links.items()}
    files |= {path: Entry.file(text.encode()) for path, text in _ETC_FILES.items()}
    files["etc/ld.so.cache"] = Entry.file(_EMPTY_LIBRARY_CACHE)
    files |= dict.fromkeys(("dev", "etc/ld.so.conf.d", "proc", "run", "sys"), Entry())
    files |= dict.fromkeys(("tmp", "var/tmp"), WORLD_WRITABLE)
    installed.write(LayerKind.SYSTEM, out)


def pack_python(
    *, lock: Path, archives: Sequence[Path], zstd: Path, python: Path, out: Path
) -> None:
    """Write the layer with Python, the compilers that Triton needs, and the entry point."""
    installed = conda.install(
        _opened(lock, archives, zstd),
        PREFIX,
        lambda name: None if _UNUSED.match(name) else f"{PREFIX}/{name}",
    )
    files = installed.files
    (gcc,) = (p for p in files if re.fullmatch(rf"{PREFIX}/bin/\w+-conda-linux-gnu-gcc", p))
    for name, program in COMPILERS.items():
        target = gcc.rpartition("/")[2].removesuffix("gcc") + program
        files[f"{PREFIX}/bin/{name}"] = Entry.link_to(target)
    first_line = f"#!/{Scheme.of(bytecode.version_of(python)).python} -IS\n"
    script = first_line.encode() + Path(serve_or_run.__file__).read_bytes()
    files[SERVE_OR_RUN] = Entry.file(script, executable=True)
    files |= dict.fromkeys(WRITABLE_FOLDERS, WORLD_WRITABLE)
    files |= bytecode.compiled(files, python)
    installed.write(LayerKind.PYTHON, out, _EXPECTED)


def pack_tools(*, lock: Path, archives: Sequence[Path], zstd: Path, out: Path) -> None:
    """Write the layer with the few programs and libraries that servers expect of any system."""
    installed = conda.install(_opened(lock, archives, zstd), PREFIX, _placing(_TOOL_FILES))
    installed.write(LayerKind.TOOLS, out, _EXPECTED)


def pack_packages(*, lock: Path, archives: Sequence[Path], zstd: Path, out: Path) -> None:
    """Write the layer with the system packages that a lane or a recipe declares."""
    installed = conda.install(
        _opened(lock, archives, zstd),
        PACKAGES_PREFIX,
        lambda name: None if re.match(_DOCUMENTS, name) else f"{PACKAGES_PREFIX}/{name}",
    )
    # A library that is loaded through its link looks beside that link for folders of its own too.
    library = r"[^/]+\.so(\.\d+)*"
    pattern = rf"({PACKAGES_PREFIX}/(s?bin/[^/]+$|lib/{library}$|lib/[^/]+(?=/{library}$))).*"
    installed.write(LayerKind.PACKAGES, out, pattern)


def unpack_python(*, archive: Path, zstd: Path, out: Path) -> None:
    """Unpack as much of a Python as it takes to compile bytecode for that version."""
    os.environ["ENGINEKILN_ZSTD"] = str(zstd.absolute() / "bin/zstd")
    modules = (
        r"[^/]+\.py|(collections|encodings|importlib)/[^/]+\.py|lib-dynload/(unicode|_codecs).*"
    )
    for name, member, content in conda.members(archive, "pkg"):
        if content and re.fullmatch(rf"bin/python3\.\d+|lib/python3\.\d+/({modules})", name):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content.read())
            (out / name).chmod(member.mode)
