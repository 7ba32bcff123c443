"""Replaces `python -m venv` in the sandbox. A new environment only wraps the engine's own."""

import os
import sys
from pathlib import Path

from _stubs import log


def main(arguments: list[str]) -> None:
    values = [at + 1 for at, word in enumerate(arguments) if word in ("-p", "--python", "--prompt")]
    named = [w for at, w in enumerate(arguments) if at not in values and not w.startswith("-")]
    folder = Path(named[0] if named else ".venv").absolute()
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin/activate").write_text("")
    for name in ("python", "python3", "pip", "pip3"):
        ours = os.path.join(os.path.dirname(sys.executable), name)
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {ours} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    log("venv", str(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
