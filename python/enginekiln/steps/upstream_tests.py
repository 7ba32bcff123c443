"""The step that finds upstream's tests for the files that a series changes, in its sdist."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath

from enginekiln.base.text import decode
from enginekiln.engines.source import File, open_tree
from enginekiln.patches.patching import PatchedTree
from enginekiln.patches.series import Patch
from enginekiln.wheels.archive import Member, write_archive

FOUND, PATCHED, UNPATCHED = "found.json", "patched.zip", "unpatched.zip"
_TESTS = "tests/"
_SETTINGS = "pyproject.toml"  # It has pytest's settings.


def gather(
    *,
    wheel: Path,
    sources: Path | None = None,
    patches: Sequence[Patch] = (),
    tools: Sequence[Path],
    out: Path,
) -> None:
    """List the test files, the most telling first. If there are any, write what running them takes.

    That is the folder `tests` with and without the patches, and the wheels in `tools`.
    """
    with open_tree(wheel, sources) as source:
        tree = PatchedTree(source)
        for patch in patches:
            tree.apply(patch)
        paths = [p for p in sorted({*source.paths, *tree.changes}) if p.startswith(_TESTS)]
        files = (p for p in paths if re.search(r"/test_[^/]*\.py$", p) and tree.changes)
        tests = {path: decode(file.data) for path in files if (file := tree.get(path))}
        found = related_tests(tree.changes.keys(), tests)
        (out / FOUND).write_text(json.dumps({"files": found, "has_tests": bool(paths)}))

        def pack(name: str, get: Callable[[str], File | None]) -> None:
            each = ((path, get(path)) for path in (*paths, _SETTINGS))
            members = (Member.compress(p, f.data, f.executable, level=1) for p, f in each if f)
            write_archive(out / name, members)

        if found:
            pack(PATCHED, tree.get)
            pack(UNPATCHED, source.get)
            for tool in tools:
                shutil.copyfile(tool, out / tool.name)


def related_tests(changed: Collection[str], tests: dict[str, str]) -> list[str]:
    """Order the tests that have to do with the changed files. `tests` has each one's source.

    First come those that are changed themselves, then those that are named after a changed file,
    and then those that only import one. Each changed file gets its best test before any its second.
    """
    ranked: list[tuple[int, int, str]] = []
    for path in map(PurePosixPath, changed):
        if str(path).startswith(_TESTS):
            ranked += [(0, 0, str(path))] * (str(path) in tests)
            continue
        parts = [part for part in path.with_suffix("").parts if part != "__init__"]
        name, imports = parts[-1].removesuffix("_kernels"), _import_pattern(parts)
        related = []
        for test, text in tests.items():
            is_named = bool(re.search(rf"/test_(\w+_)?{re.escape(name)}(_\w+)?\.py$", test))
            uses = path.suffix == ".py" and parts[-1] in text and bool(imports.search(text))
            is_namesake = test.endswith(f"/test_{name}.py")
            # No test can import a C++ or CUDA source, so its name is all that we have.
            if uses or (path.suffix != ".py" and is_namesake):
                shared = len(set(parts) & set(test.split("/")))
                related.append(
                    (1 if is_namesake else 2 if is_named else 3, -shared, len(text), test)
                )
        ranked += [(each[0], n, each[-1]) for n, each in enumerate(sorted(related))]
    return list(dict.fromkeys(test for *_, test in sorted(ranked)))


def _import_pattern(parts: list[str]) -> re.Pattern[str]:
    """Match a statement that imports the module with these parts in its name."""
    module, parent, name = (re.escape(".".join(p)) for p in (parts, parts[:-1], parts[-1:]))
    from_parent = rf"from {parent} import (\([^)]*|[^\n(]*)\b{name}\b"
    return re.compile(rf"^\s*(import {module}(?![\w.])|from {module} import|{from_parent})", re.M)
