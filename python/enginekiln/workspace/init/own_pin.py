"""Chooses the commit of enginekiln that a new repository pins for Bazel and CI."""

import json
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from enginekiln.base import git
from enginekiln.base.errors import InputError, UsageError
from enginekiln.base.folders import toolchains_folder
from enginekiln.fetch.transport import local_path
from enginekiln.fetch.urls import redact


def _commit_of(folder: Path) -> str | None:
    with suppress(InputError):
        if (folder / ".git").exists():
            return f"git+{folder.as_uri()}@{git.text(folder, 'rev-parse', 'HEAD')}"
    return None


def choose_own_pin(given: str | None) -> str | None:
    """Return `git+URL@COMMIT`: the given one without its login, or else this install's own."""
    if not given:
        return _installed_from()
    if not re.fullmatch(r"git\+[a-z]+://[^\s;#]+@[0-9a-f]{40}", given):
        raise UsageError("write --enginekiln as git+URL@COMMIT, with the whole commit")
    return redact(given) if re.match(r"git\+https?:", given) else given


def _installed_from() -> str | None:
    """Find the commit that this enginekiln was installed from. A wheel does not record one."""
    # Bazel's runfiles link to the checkout.
    if checkout := _commit_of((toolchains_folder() / "bazel.json").resolve().parents[2]):
        return checkout
    with suppress(metadata.PackageNotFoundError):
        # Installers write this record, and leave any password out of it.
        text = metadata.distribution("enginekiln").read_text("direct_url.json")
        record = json.loads(text or "{}")
        if record.get("vcs_info", {}).get("vcs") == "git":
            return f"git+{record['url']}@{record['vcs_info']['commit_id']}"
        if "dir_info" in record:
            return _commit_of(local_path(record["url"]))
    return None
