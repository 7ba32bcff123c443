"""Splits the changes of a RUN that applies several diffs, so that each diff becomes a patch."""

import json
import posixpath
from collections.abc import Mapping

from enginekiln.engines.source import File
from enginekiln.importer.dockerfiles.rootfs import RootFs
from enginekiln.importer.scripts.container import Result
from enginekiln.patches.patching import Files

# A patch's title, and the files of each package as they are after it.
Part = tuple[str, dict[str, Files]]


def stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def parts_of(rootfs: RootFs, result: Result, whole: Part, inodes: Mapping[int, str]) -> list[Part]:
    """Return a step's changes as one part for each diff, with its other edits between them.

    `inodes` gives the path of each file of the image before the step.
    """
    (title, changes), owners = whole, rootfs.packages.owners()
    parts: list[Part] = []
    for inode, files in (json.loads(line[5:]) for line in result.log if line.startswith("diff ")):
        before: dict[str, Files] = {}
        after: dict[str, Files] = {}
        for path, states in files.items():
            if name := rootfs.installed_name(rootfs.resolve(path)):
                package = owners.get(name.partition("/")[0], rootfs.engine.name)
                # A file that ends as it began, as after a diff that is taken back, is in no patch.
                if (in_tree := rootfs.tree_path(package, name)) in changes.get(package, ()):
                    for side, state in zip((before, after), states, strict=True):
                        file = state and File(state[0].encode("latin-1"), state[1])
                        side.setdefault(package, {})[in_tree] = file
        parts += [("", before), (stem(inodes.get(inode, "")), after)] if after else []
    if len(parts) > 2:
        return [*parts, ("", changes)]
    return [(parts[1][0] or title if parts else title, changes)]
