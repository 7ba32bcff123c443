"""The user's options for `enginekiln import`."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from enginekiln.importer.scripts.sandbox import Limits


def expand_places(text: str, site: str, package: str) -> str:
    """Replace {site} and {package} with the paths of site-packages and the engine's package."""
    return text.replace("{site}", site).replace("{package}", f"{site}/{package}")


class ImportOptions(NamedTuple):
    arguments: list[str]  # The script's arguments.
    variables: dict[str, str]  # The script's environment, or that of a Dockerfile's base image.
    limits: Limits
    sandboxed: bool
    force: bool
    # The rest are for a Dockerfile.
    build_args: dict[str, str]
    target: str | None
    context: Path | None
    site: str | None
    skipped: Collection[int]  # The lines of the instructions to leave out.
    spec_words: list[str]  # SPEC and its options, for a `pin` command that the user can run.

    def expanded_variables(self, site: str, package: str) -> dict[str, str]:
        return {name: expand_places(text, site, package) for name, text in self.variables.items()}
