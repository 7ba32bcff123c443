"""Compiles Python sources to reproducible bytecode. `bytecode.py` runs it on the pinned Python.

It reads a marshalled list of (path, source) pairs, and writes a marshalled list of .pyc contents.
It is run as a single file, so it imports nothing from enginekiln.
"""

from __future__ import annotations

import importlib.util
import marshal
import sys

# With this flag, Python checks a .pyc against its source, so it never hides a file that a user
# mounts over that source.
_CHECKED_HASH = (0b11).to_bytes(4, "little")


def _compiled(path: str, source: bytes) -> bytes | None:
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):  # Templates, and tests for Python 2.
        return None
    header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source)
    return header + marshal.dumps(code)


if __name__ == "__main__":
    # Python shares these short strings, and marshal records whether a string is interned. Interning
    # them all keeps the output from depending on which files were compiled before.
    interned = [sys.intern(text) for text in ("", *map(chr, range(256)))]
    sources = marshal.loads(sys.stdin.buffer.read())
    sys.stdout.buffer.write(marshal.dumps([_compiled(*pair) for pair in sources]))
