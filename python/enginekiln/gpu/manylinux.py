"""What a library in a manylinux_2_28 wheel may need."""

import re
from collections.abc import Iterator

from enginekiln.gpu import elf

_NEWEST_SYMBOLS = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
_LIBRARIES = {"libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"}
_LIBRARIES |= {"libstdc++.so.6", "libgcc_s.so.1", "ld-linux-x86-64.so.2"}


def findings(data: bytes | bytearray, provided: set[str]) -> Iterator[str]:
    """`provided` are the libraries that torch or the driver brings."""
    needs = elf.dynamic_needs(data)
    for library in sorted(set(needs.libraries) - _LIBRARIES - provided):
        yield f"needs {library}, which manylinux_2_28 lacks"
    for search_path in needs.search_paths:
        yield f"has the search path {search_path}"
    # The CUDA runtime versions its symbols by its own name.
    for version in sorted(set(needs.symbol_versions) - provided):
        match = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
        if not match or tuple(map(int, match[2].split("."))) > _NEWEST_SYMBOLS.get(match[1], ()):
            yield f"needs {version}, which manylinux_2_28 lacks"
