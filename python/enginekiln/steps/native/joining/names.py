"""Reads mangled C++ symbol names, to guess which project and which source defines them."""

import re

_START = re.compile(r"_Z(?:GV|T[HISVW]|Thn?\d+_|Z|L)*(?:N[rVKRO]*)?(S[tabsiod])?")
_PART = re.compile(r"L?(\d+)")
# Their code comes from headers that no patch to the engine changes.
_LIBRARIES = {"std", "__gnu_cxx", "__cxxabiv1", "torch", "at", "c10", "caffe2", "cub", "thrust"}
_CUTLASS = {"cutlass", "cute"}
_PARAMETERS = r"\((?:[^()]|\([^()]*\))*\)"


def parts(symbol: str) -> list[str]:
    """Split a symbol into its scopes and its own name, up to the first template argument."""
    if not (start := _START.match(symbol)):
        return [symbol]
    found, at = ["std"] if start[1] else [], start.end()
    is_nested = "N" in start[0]
    while (is_nested or len(found) <= bool(start[1])) and (part := _PART.match(symbol, at)):
        at = part.end() + int(part[1])
        found.append(symbol[part.end() : at])
    return found or ["operator"]


def readable(symbol: str) -> str:
    """Return a readable name, such as `vllm::rms_norm`, for messages."""
    return "::".join(parts(symbol))


def is_cutlass(symbol: str) -> bool:
    """Say whether a symbol is in one of CUTLASS's namespaces."""
    return parts(symbol)[0] in _CUTLASS


def is_engine_code(symbol: str) -> bool:
    """Say whether a symbol is C++, and outside every library's namespace."""
    return symbol.startswith("_Z") and parts(symbol)[0] not in {*_LIBRARIES, *_CUTLASS, "operator"}


def code_of(text: str) -> str:
    """Remove the comments and strings from C++ source."""
    return re.sub(r'//.*|/\*[\s\S]*?\*/|\'"\'|"(?:\\.|[^"\\\n])*"', " ", text)


def may_be_defined_in(symbol: str, text: str) -> bool:
    """Say whether C++ source could hold a symbol's definition. It errs towards yes."""
    scope, name = parts(symbol)[0], re.escape(parts(symbol)[-1])
    if scope in _LIBRARIES | _CUTLASS and not re.search(rf"\bnamespace\s+{scope}\b", text):
        return False
    function = rf"\b{name}\s*(?:<[^;{{}}]*>\s*)?{_PARAMETERS}[^;{{}}()]*{{"
    is_class = rf"\b(?:struct|class)\s+{name}\b[^;]*{{"
    # A macro can define a function whose name is one of its arguments.
    argument = rf"^[A-Z_0-9]+\([^;()]*\b{name}\b"
    return bool(re.search(f"{function}|{is_class}|{argument}", text, re.M))
