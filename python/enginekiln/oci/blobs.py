"""Caches the blobs of images by digest.

Each is hashed on arrival, and later checked by size and time.
"""

import re
from collections.abc import Callable
from pathlib import Path

from enginekiln.base.derived import cached, sha256_of, size_and_mtime
from enginekiln.base.errors import InputError
from enginekiln.base.folders import cache_folder

FOLDER = "images"


def hex_of(digest: str) -> str:
    """Return the hex digits of a digest such as `sha256:...`."""
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest!r} is no sha256 digest")
    return digest.removeprefix("sha256:")


def cache_path(name: str) -> Path:
    return cache_folder() / FOLDER / name


def blob(digest: str, write: Callable[[Path], object], image: str) -> Path:
    """Return the cached blob.

    If it is missing, `write` must fetch it to the path that it is given.
    """

    def verified(path: Path) -> None:
        write(path)
        if (found := sha256_of(path)) != hex_of(digest):
            raise damaged(image, f"its blob {digest} has the hash {found}")

    return cached(cache_path(hex_of(digest)), verified, size_and_mtime)


def damaged(image: str, cause: object) -> InputError:
    """Make the error for a damaged image."""
    return InputError(f"the image {image} is damaged: {cause}. Pull or save it again.")
