"""Tells when a changed header only declares other functions, which its reader never calls.

sglang-kernel declares all of its ops in one header, which a library that we cannot compile reads
too. Without this, no patch could add an op.
"""

import re

_TOKEN = re.compile(
    rb"""//.*|/\*[\s\S]*?\*/|\#(?:\\\r?\n|.)*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S"""
)
# A return type, a name and parameters, with a space between all tokens. A name in upper case may be
# a macro. A first parameter with no name of its own may be the initial value of a variable.
_PROTOTYPE = re.compile(
    rb"(?!typedef )(?:[\w:<>,*&]+ )+([a-z]\w*) \( (?:(?:[\w:<>,*&]+ )*[\w>*&]+ \w+ [^{}#]*)?\) ;"
)


def differs_for(reader: bytes, old: bytes, new: bytes) -> bool:
    """Say whether two versions of a header may give other code in the sources `reader`."""
    used = set(re.findall(rb"\w+", reader))
    return _without_unused(old, used) != _without_unused(new, used)


def _without_unused(header: bytes, used: set[bytes]) -> list[bytes]:
    """Return a header's tokens, less its comments and its top-level prototypes of unused names."""
    kept, start, depth = list[bytes](), 0, 0
    for token in _TOKEN.findall(header):
        if token.startswith((b"//", b"/*")):
            continue
        kept.append(token)
        depth += (token == b"{") - (token == b"}")
        if token in (b";", b"}") or token.startswith(b"#"):
            found = not depth and _PROTOTYPE.fullmatch(b" ".join(kept[start:]))
            if found and found[1] not in used:
                del kept[start:]
            start = len(kept)
    return kept
