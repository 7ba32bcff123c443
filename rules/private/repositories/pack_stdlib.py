"""Packs the standard library, compiled, into one zip: a sandbox pays for each input file."""

import importlib.util
import marshal
import shutil
import zipfile
from pathlib import Path

_LIBRARY = Path("lib/python3.12")
_UNUSED = {"test", "idlelib", "tkinter", "turtledemo", "ensurepip", "site-packages"}
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def main() -> None:
    # Python prefers the zip as soon as it has its final name.
    scratch = Path("stdlib.zip")
    with zipfile.ZipFile(scratch, "w") as archive:
        for path in sorted(_LIBRARY.rglob("*.py")):
            name = path.relative_to(_LIBRARY)
            if name.parts[0] not in _UNUSED:
                source = path.read_bytes()
                code = marshal.dumps(compile(source, f"python312.zip/{name}", "exec"))
                header = _UNCHECKED_HASH + importlib.util.source_hash(source)
                archive.writestr(zipfile.ZipInfo(str(name)), source)
                archive.writestr(
                    zipfile.ZipInfo(f"{name}c"), importlib.util.MAGIC_NUMBER + header + code
                )
    scratch.rename("lib/python312.zip")
    for path in _LIBRARY.iterdir():
        if path.is_file():
            path.unlink()
        elif path.name != "lib-dynload":
            shutil.rmtree(path)


if __name__ == "__main__":
    main()
