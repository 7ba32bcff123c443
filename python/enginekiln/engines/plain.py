"""Describes any other package of a runtime, such as transformers, from the files in its wheel."""

import re
from collections import Counter

from enginekiln.engines.engine import SITE, Engine
from enginekiln.fetch.pin import canonical_name
from enginekiln.gpu.elf import is_library
from enginekiln.wheels.wheel import Wheel

# Where repositories keep their packages.
_SOURCE_ROOTS = ("src/", "python/", "lib/")
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hip|hh|hpp|inc|inl|pyx|pxd|pxi|rs|td|f90|cmake)$")
_BUILD_FILES = ("CMakeLists.txt", "Cargo.toml", "Cargo.lock", "meson.build")
_COMPILED_AT_RUN_TIME = re.compile(r"triton/backends/\w+/\w+\.c")
# AITER compiles its HIP sources, templates and generators at run time, but only if its cache lacks
# the module, so a change to one would be lost. The Python of `cpp_itfs` is simply imported.
_AITERS_SOURCES = re.compile(r"aiter_meta/(csrc|3rdparty)/(?!cpp_itfs/.*\.py$).*")


def plain_package(wheel: Wheel) -> Engine:
    """Work out a package's folders, and which of its files are compiled into binaries."""
    name = canonical_name(wheel.name.distribution)
    tops = Counter(top for path in wheel.names if "/" in path and (top := path.split("/")[0]))
    folders = [top for top, _ in tops.most_common() if top.isidentifier()]
    own = name.replace("-", "_")
    # Most of amd-aiter's files are in `aiter_meta`, and its package is `aiter`.
    package = next((top for top in (own, *own.split("_"), *folders) if top in folders), own)
    others = [f"{top}/" for top in folders if top != package]
    others += [path for path in wheel.names if "/" not in path]
    places = {f"{package}/": f"{package}/"} | {top: SITE + top for top in others}
    # A module that Cython or mypyc has compiled hides its source.
    compiled = {re.sub(r"(\.[\w-]+)?\.so$", ".py", n) for n in wheel.names if is_library(n)}

    has_binaries = bool(compiled) or any(map(_AITERS_SOURCES.fullmatch, wheel.names))

    def is_compiled(path: str) -> bool:
        path = path.removeprefix(SITE)
        is_source = bool(_NATIVE.search(path)) or path.endswith(_BUILD_FILES)
        in_binary = has_binaries and is_source and not _COMPILED_AT_RUN_TIME.fullmatch(path)
        return in_binary or path in compiled or bool(_AITERS_SOURCES.fullmatch(path))

    moved = tuple((root + top, at) for root in ("", *_SOURCE_ROOTS) for top, at in places.items())
    return Engine(name, package, is_pruned=False, moved=moved, is_compiled=is_compiled)
