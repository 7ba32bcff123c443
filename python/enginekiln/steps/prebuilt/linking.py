"""The step that links the objects of a JIT module. Like a compile, it imports next to nothing."""

import json
from collections.abc import Sequence
from pathlib import Path

from enginekiln.steps.compiler import build_directory

LIBRARY = "module.so"


def link_module(*, module: Path, objects: Sequence[Path], gcc: Path, out: Path) -> None:
    """Link the library that the file `module` describes. Empty objects are left out."""
    described = json.loads(module.read_bytes())
    failure = f"the module {Path(described['library']).stem} does not link:"
    advice = "Mend the patch that changes its sources, or remove it from 'modules'."
    with build_directory(gcc, failure, advice) as directory:
        present = [path for path in objects if path.stat().st_size]
        names = [f"{index}.o" for index in range(len(present))]
        for name, path in zip(names, present, strict=True):
            (directory.folder / name).symlink_to(path.absolute())
        (out / LIBRARY).write_bytes(directory.link(["-Wl,--strip-all", *names], described["links"]))
