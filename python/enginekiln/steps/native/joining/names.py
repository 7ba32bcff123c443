"""Reads mangled C++ symbol names, to tell which project they belong to."""

import re

_START = re.compile(r"_Z(?:GV|T[HISVW]|Thn?\d+_|Z|L)*(?:N[rVKRO]*)?(S[tabsiod])?")
_PART = re.compile(r"L?(\d+)")
_SPECIAL = re.compile(r"[CD]\d|[a-z][A-Za-z]")
# Their code comes from headers that no patch to the engine changes.
_STANDARD = {"std", "__gnu_cxx", "__cxxabiv1"}
_LIBRARIES = _STANDARD | {"torch", "at", "c10", "caffe2", "pybind11", "cub", "thrust", "cuda"}
_CUTLASS = {"cutlass", "cute"}


def _read(symbol: str) -> tuple[list[str], int]:
    """Return the names at the start of a symbol, and where more of its name would follow."""
    if not (start := _START.match(symbol)):
        return [symbol], len(symbol)
    found, at = ["std"] if start[1] else [], start.end()
    is_nested = "N" in start[0]
    while (is_nested or len(found) <= bool(start[1])) and (part := _PART.match(symbol, at)):
        at = part.end() + int(part[1])
        found.append(symbol[part.end() : at])
    return found or ["operator"], at if is_nested or not found else len(symbol)


def parts(symbol: str) -> list[str]:
    """Split a symbol into its scopes and its own name, up to the first template argument."""
    return _read(symbol)[0]


def readable(symbol: str) -> str:
    """Return a readable name, such as `vllm::rms_norm`, for messages."""
    return "::".join(parts(symbol))


def is_cutlass(symbol: str) -> bool:
    """Say whether a symbol is in one of CUTLASS's namespaces."""
    return parts(symbol)[0] in _CUTLASS


def is_library_code(symbol: str) -> bool:
    """Say whether a symbol is in the namespace of the standard library, torch or NVIDIA's."""
    return symbol.startswith("_Z") and parts(symbol)[0] in _LIBRARIES | _CUTLASS


def is_standard(symbol: str) -> bool:
    """Say whether a symbol belongs to the compiler's runtime, or to the C or C++ library."""
    is_cpp = symbol.startswith("_Z")
    return parts(symbol)[0] in _STANDARD if is_cpp else symbol.startswith(("_", "atexit"))


def is_local_static(symbol: str) -> bool:
    """Say whether a symbol is a function's static variable, or the guard of one."""
    return symbol.startswith(("_ZZ", "_ZGVZ"))


def is_special(symbol: str) -> bool:
    """Say whether a function is an operator, a constructor or a destructor.

    A library's templates call those without being told their names.
    """
    return symbol.startswith("_Z") and bool(_SPECIAL.match(symbol, _read(symbol)[1]))
