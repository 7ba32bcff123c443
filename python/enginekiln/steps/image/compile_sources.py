"""Turns (path, source) pairs on standard input into bytecode files, on the pinned Python.

It is run as a file, so it imports nothing from enginekiln.
"""

import importlib.util
import marshal
import sys

# Checked against its source at each import, so that it masks no file that a user mounts there.
_CHECKED_HASH = (0b11).to_bytes(4, "little")


def _compiled(path: str, source: bytes) -> bytes | None:
    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):  # Templates, and tests for Python 2.
        return None
    header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(source)
    return header + marshal.dumps(code)


if __name__ == "__main__":
    # These strings are shared, so how marshal writes one would depend on what ran before.
    interned = [sys.intern(text) for text in ("", *map(chr, range(256)))]
    sources = marshal.loads(sys.stdin.buffer.read())
    sys.stdout.buffer.write(marshal.dumps([_compiled(*pair) for pair in sources]))
