"""Where this enginekiln came from, so that a new repository can pin the same one."""

import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from enginekiln.base import git
from enginekiln.base.errors import InputError
from enginekiln.base.folders import toolchains_folder


def _commit_of(folder: Path) -> str | None:
    with suppress(InputError):
        if (folder / ".git").exists():
            return f"git+{folder.as_uri()}@{git.text(folder, 'rev-parse', 'HEAD')}"
    return None


def own_source() -> str | None:
    """As `git+URL@COMMIT`. None after an install from a package, which does not say."""
    # Bazel's runfiles link to the checkout.
    if checkout := _commit_of((toolchains_folder() / "bazel.json").resolve().parents[2]):
        return checkout
    with suppress(metadata.PackageNotFoundError):
        # Installers write this record, and leave any password out of it.
        record = json.loads(
            metadata.distribution("enginekiln").read_text("direct_url.json") or "{}"
        )
        if record.get("vcs_info", {}).get("vcs") == "git":
            return f"git+{record['url']}@{record['vcs_info']['commit_id']}"
        if "dir_info" in record:
            return _commit_of(Path(url2pathname(urlsplit(record["url"]).path)))
    return None
