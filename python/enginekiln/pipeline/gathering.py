"""Gathers downloads into an offline folder, for `enginekiln download`.

It does not predict what a build needs. Instead, the build's own code fetches everything into an
empty cache, whose folder of downloads is a link to the offline folder.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from enginekiln.base import atomic
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder
from enginekiln.fetch import offline
from enginekiln.fetch.pin import Pin
from enginekiln.fetch.store import REPOSITORY
from enginekiln.pipeline.caching import known_pins

_BAZEL_ROOTS = ("MODULE.bazel", "REPO.bazel", "WORKSPACE", "WORKSPACE.bazel")


def is_target(word: str) -> bool:
    """Say whether a word is a Bazel label or pattern. No pinned file's name has these signs."""
    return any(sign in word for sign in ("/", ":", "@", "..."))


def pins_named(files: Sequence[str]) -> list[Pin]:
    """Find pins by their files' names, in the locks of the lanes and the toolchains."""
    pins = [pin for pin in known_pins() if pin.file in files]
    if unknown := set(files) - {pin.file for pin in pins}:
        raise InputError(
            f"no lane here and no toolchain pins {min(unknown)}. Name a pinned file, or a Bazel "
            "target such as //:vllm_bundle_sm120."
        )
    return pins


def find_bazel() -> str:
    """Return the workspace's `tools/bazel`, or else the `bazel` on PATH."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if any((folder / name).is_file() for name in _BAZEL_ROOTS):
            if program := shutil.which(folder / "tools/bazel") or shutil.which("bazel"):
                return str(program)
            raise InputError(f"{folder} has no tools/bazel. Put your `bazel` on PATH.")
    raise InputError("this folder is in no Bazel workspace. Run this where you run Bazel.")


@contextmanager
def downloading_into(folder: Path) -> Iterator[None]:
    """Move this process and its children to an empty cache, whose downloads are in `folder`."""
    (files := folder.absolute() / offline.FILES).mkdir(parents=True, exist_ok=True)
    usual = cache_folder()
    with atomic.scratch_beside(usual / "download") as scratch:
        (scratch / REPOSITORY).mkdir(parents=True)
        (scratch / REPOSITORY / files.parent.name).symlink_to(files.parent)
        os.environ["ENGINEKILN_CACHE"] = str(scratch)
        os.environ[offline.REUSE_VARIABLE] = str(usual / REPOSITORY)
        os.environ.pop(offline.VARIABLE, None)
        yield


def fetch_for_targets(bazel: str, targets: Sequence[str], flags: Sequence[str]) -> None:
    """Have a new Bazel server analyse the targets, which fetches all that they need."""
    start = [bazel, f"--output_base={cache_folder() / 'bazel'}"]
    caches = [f"--repository_cache={cache_folder() / 'repository'}", "--disk_cache="]
    # The workspace's `bazel-bin` belongs to its own server.
    no_links = "--experimental_convenience_symlinks=ignore"
    try:
        build = [*start, "build", *flags, "--nobuild", *caches, no_links, "--", *targets]
        if subprocess.run(build, check=False).returncode:
            raise InputError("Bazel could not fetch for those targets. Its messages are above.")
    finally:
        subprocess.run([*start, "clean", "--expunge", no_links], capture_output=True, check=False)
