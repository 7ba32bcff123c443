"""Writes a patch from two versions of some files, with `git diff`."""

import re
import tempfile
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.engines.engine import Engine
from enginekiln.patches.patching import Files, write_file


def diff_trees(repository: Path, before: str, after: str) -> bytes:
    """Return the diff of two trees in a repository, without the blob ids."""
    options = ("--no-color", "--find-renames=90%", "--no-ext-diff")
    text = git.output(repository, "-c", "core.quotePath=false", "diff", *options, before, after)
    if binary := re.search(rb"^Binary files (?:a/(.*)|.*) and (?:b/(.*)|.*) differ$", text, re.M):
        name = (binary[2] or binary[1]).decode(errors="replace")
        raise InputError(f"{name} is a binary file, which a patch cannot hold. Leave it out.")
    return re.sub(rb"^(index \w+\.\.\w+|similarity index ).*\n", b"", text, flags=re.M)


def diff_files(engine: Engine, before: Files, after: Files) -> bytes:
    """Return the diff of two sets of files, with the paths of the engine's repository."""
    with tempfile.TemporaryDirectory() as name:
        repository, trees = Path(name), list[str]()
        git.create(repository)
        for files in (before, after):
            if trees and any(before.values()):
                git.output(repository, "rm", "-rfq", ".")
            for path, file in files.items():
                if file:
                    write_file(repository / engine.repository_path(path), file)
            git.output(repository, "add", "--all", "--force")
            trees.append(git.text(repository, "write-tree"))
        return diff_trees(repository, *trees)
